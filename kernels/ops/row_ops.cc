// Ops that read and write a table's rows.

#include <string>

#include "kernels/base/memory.h"
#include "kernels/base/status.h"
#include "kernels/client/lookup.h"
#include "kernels/model/assignment.h"
#include "kernels/model/gradient.h"
#include "kernels/model/keys.h"
#include "kernels/model/options.h"
#include "kernels/ops/table_op.h"
#include "kernels/ops/tensors.h"
#include "kernels/store/calls.h"
#include "tensorflow/core/framework/common_shape_fns.h"

namespace carls {
namespace {

// `anchor` is a scalar variable, which makes a tape record the op. `table_id`
// is for the gradient function in Python. `probe` is a zero, which only stored
// graphs use.
REGISTER_OP("CarlsLookup")
    .Input("table: resource")
    .Input("anchor: float")
    .Input("keys: key_type")
    .Output("values: float")
    .Output("memo: uint8")
    .Output("probe: float")
    .Attr("key_type: {string, int64}")
    .Attr("dim: int")
    .Attr("unknown: {'initial_value', 'mean', 'by_ticket'}")
    .Attr("count: bool")
    .Attr("table_id: string")
    .Attr("sharded: bool = false")
    .CARLS_TICKET_INPUT.SetShapeFn([](InferenceContext* c) {
      CARLS_ASSIGN_OR_RETURN(const ShapeHandle values,
                             AppendDim(c, c->input(2)));
      c->set_output(0, values);
      c->set_output(1, c->Vector(c->UnknownDim()));
      c->set_output(2, c->Scalar());
      return absl::OkStatus();
    });

class LookupOp : public TableOp {
 public:
  explicit LookupOp(tf::OpKernelConstruction* context) : TableOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("unknown", &unknown_));
    OP_REQUIRES_OK(context, context->GetAttr("count", &count_));
  }

 private:
  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto keys, call.ReadKeys(2, "keys"));
    CARLS_ASSIGN_OR_RETURN(
        const auto values,
        call.Output<float>(0, call.input(2).shape(), {call.options().dim}));
    CARLS_ASSIGN_OR_RETURN(const Unknown unknown, call.ReadUnknown(unknown_));
    CARLS_RETURN_IF_ERROR(call.Run(calls::Lookup{keys, unknown, values}));
    CARLS_RETURN_IF_ERROR(call.OutputScalar(2, 0.0f));
    if (!call.IsNeeded(1)) return call.MemoOutput(1)(0).status();
    return WriteLookupMemo(call.table(), keys, count_, call.MemoOutput(1));
  }

  std::string unknown_;
  bool count_;
};
CARLS_REGISTER_KERNEL("CarlsLookup", LookupOp);

// In every gradient op, `order` is not read: it is the handle that later reads
// use, which makes them wait. `anchor_gradient` is a zero that keeps the op
// from being pruned.
REGISTER_OP("CarlsLookupGradient")
    .Input("table: resource")
    .Input("order: resource")
    .Input("memo: uint8")
    .Input("upstream: float")
    .Input("loss_scale: float")
    .Output("anchor_gradient: float")
    .Attr("sharded: bool = false")
    .CARLS_GRADIENT_INPUTS.SetShapeFn(tf::shape_inference::ScalarShape);

class LookupGradientOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(
        Gradient gradient,
        LookupGradient(call.options(), call.ReadMemo(2),
                       Values<float>(call.input(3)), call.threads()));
    CARLS_ASSIGN_OR_RETURN(const float zero, call.Queue(std::move(gradient)));
    return call.OutputScalar(0, zero);
  }
};
CARLS_REGISTER_KERNEL("CarlsLookupGradient", LookupGradientOp);

REGISTER_OP("CarlsAdd")
    .Input("table: resource")
    .Input("keys: key_type")
    .Attr("key_type: {string, int64}")
    .SetShapeFn(tf::shape_inference::NoOutputs);

REGISTER_OP("CarlsRemove")
    .Input("table: resource")
    .Input("keys: key_type")
    .Attr("key_type: {string, int64}")
    .SetShapeFn(tf::shape_inference::NoOutputs);

template <class Write>
absl::Status WriteKeys(const Call& call) {
  CARLS_ASSIGN_OR_RETURN(const auto keys, call.ReadKeys(1, "keys"));
  return call.Run(Write{keys});
}

class AddOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    return WriteKeys<calls::Add>(call);
  }
};
CARLS_REGISTER_KERNEL("CarlsAdd", AddOp);

class RemoveOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_RETURN_IF_ERROR(WriteKeys<calls::Remove>(call));
    // What a large call took may be far more than the table that is left.
    if (call.input(1).NumElements() > 1 << 18) ReleaseFreedMemory();
    return absl::OkStatus();
  }
};
CARLS_REGISTER_KERNEL("CarlsRemove", RemoveOp);

// `counts` and `slots` may be empty. See Assignment.
REGISTER_OP("CarlsAssign")
    .Input("table: resource")
    .Input("keys: key_type")
    .Input("values: float")
    .Input("counts: int64")
    .Input("slots: float")
    .Input("first_slot: int64")
    .Attr("key_type: {string, int64}")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class AssignOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto keys, call.ReadKeys(1, "keys"));
    CARLS_ASSIGN_OR_RETURN(const Assignment assignment,
                           call.ReadAssignment(1, keys));
    return call.Run(calls::Assign{assignment});
  }
};
CARLS_REGISTER_KERNEL("CarlsAssign", AssignOp);

REGISTER_OP("CarlsCounts")
    .Input("table: resource")
    .Input("keys: key_type")
    .Output("counts: int64")
    .Output("stored: bool")
    .Attr("key_type: {string, int64}")
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->input(1));
      c->set_output(1, c->input(1));
      return absl::OkStatus();
    });

class CountsOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto keys, call.ReadKeys(1, "keys"));
    CARLS_ASSIGN_OR_RETURN(const auto counts,
                           call.Output<int64_t>(0, call.input(1).shape()));
    CARLS_ASSIGN_OR_RETURN(const auto stored,
                           call.Output<bool>(1, call.input(1).shape()));
    CARLS_RETURN_IF_ERROR(call.Run(calls::Counts{keys, counts}));
    for (size_t i = 0; i < keys.size(); ++i) {
      stored[i] = counts[i] != calls::Counts::kNoRowCount;
      if (!stored[i]) counts[i] = 0;
    }
    return absl::OkStatus();
  }
};
CARLS_REGISTER_KERNEL("CarlsCounts", CountsOp);

// All of each key's slots, one after the other.
REGISTER_OP("CarlsSlots")
    .Input("table: resource")
    .Input("keys: key_type")
    .Output("slots: float")
    .Attr("key_type: {string, int64}")
    .SetShapeFn([](InferenceContext* c) {
      ShapeHandle shape;
      CARLS_RETURN_IF_ERROR(
          c->Concatenate(c->input(1), c->Vector(c->UnknownDim()), &shape));
      c->set_output(0, shape);
      return absl::OkStatus();
    });

class SlotsOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto keys, call.ReadKeys(1, "keys"));
    const int64_t width =
        call.options().optimizer.StateFloats(call.options().dim);
    CARLS_ASSIGN_OR_RETURN(
        const auto slots,
        call.Output<float>(0, call.input(1).shape(), {width}));
    return call.Run(calls::Slots{keys, slots});
  }
};
CARLS_REGISTER_KERNEL("CarlsSlots", SlotsOp);

}  // namespace
}  // namespace carls
