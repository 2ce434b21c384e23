// Ops that tell several things of a table's rows, all from one instant.

#include <algorithm>

#include "kernels/base/limits.h"
#include "kernels/base/status.h"
#include "kernels/model/keys.h"
#include "kernels/ops/table_op.h"
#include "kernels/ops/tensors.h"
#include "kernels/store/calls.h"

namespace carls {
namespace {

// A key without a row reads as NaN, and padding as zeros.
REGISTER_OP("CarlsStoredRows")
    .Input("table: resource")
    .Input("keys: key_type")
    .Output("values: float")
    .Attr("key_type: {string, int64}")
    .Attr("dim: int")
    .SetShapeFn([](InferenceContext* c) {
      CARLS_ASSIGN_OR_RETURN(const ShapeHandle values,
                             AppendDim(c, c->input(1)));
      c->set_output(0, values);
      return absl::OkStatus();
    });

class StoredRowsOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto keys, call.ReadKeys(1, "keys"));
    CARLS_ASSIGN_OR_RETURN(
        const auto values,
        call.Output<float>(0, call.input(1).shape(), {call.options().dim}));
    return call.Run(calls::Lookup{keys, Unknown::kNaN, values});
  }
};
CARLS_REGISTER_KERNEL("CarlsStoredRows", StoredRowsOp);

// Its outputs 0 and 1 are the keys and the values of many rows.
class ExportOp : public TableOp {
 public:
  explicit ExportOp(tf::OpKernelConstruction* context) : TableOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("most_bytes", &most_bytes_));
  }

 protected:
  // `call` and `keys` must outlive the result.
  calls::Export IntoOutputs(const Call& call, KeyOutput& keys) const {
    const auto allocate = [this, &call,
                           &keys](int64_t rows) -> absl::StatusOr<float*> {
      CARLS_RETURN_IF_ERROR(
          call.CheckGathered(4 * rows * call.options().dim, most_bytes_));
      CARLS_ASSIGN_OR_RETURN(keys, call.OutputKeys(0, {}, {rows}));
      CARLS_ASSIGN_OR_RETURN(
          const auto values,
          call.Output<float>(1, {}, {rows, call.options().dim}));
      return values.data();
    };
    return {allocate, [&keys](size_t place, Key key) { keys(place, key); }};
  }

  absl::Status CheckOutputs(const Call& call, int count) const {
    for (int output = 0; most_bytes_ >= 0 && output < count; ++output)
      CARLS_RETURN_IF_ERROR(
          call.CheckGathered(call.OutputBytes(output), most_bytes_));
    return absl::OkStatus();
  }

 private:
  int64_t most_bytes_;
};

// See CheckGathered for `most_bytes`.
REGISTER_OP("CarlsToTensors")
    .Input("table: resource")
    .Output("keys: key_type")
    .Output("values: float")
    .Attr("key_type: {string, int64}")
    .Attr("dim: int")
    .Attr("most_bytes: int = -1")
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->Vector(c->UnknownDim()));
      CARLS_ASSIGN_OR_RETURN(const ShapeHandle values,
                             AppendDim(c, c->output(0)));
      c->set_output(1, values);
      return absl::OkStatus();
    });

class ToTensorsOp : public ExportOp {
  using ExportOp::ExportOp;

  absl::Status Run(const Call& call) const override {
    KeyOutput keys;
    CARLS_RETURN_IF_ERROR(call.Run(IntoOutputs(call, keys)));
    return CheckOutputs(call, 1);
  }
};
CARLS_REGISTER_KERNEL("CarlsToTensors", ToTensorsOp);

// See calls::Export, and CheckGathered for `most_bytes`.
REGISTER_OP("CarlsContents")
    .Input("table: resource")
    .Input("most: int64")
    .Output("keys: key_type")
    .Output("values: float")
    .Output("counts: int64")
    .Output("tags: string")
    .Output("tag_splits: int64")
    .Output("cosine: bool")
    .Attr("key_type: {string, int64}")
    .Attr("dim: int")
    .Attr("with_tags: bool")
    .Attr("most_bytes: int = -1")
    .SetShapeFn([](InferenceContext* c) {
      CARLS_RETURN_IF_ERROR(VectorOutputs(c));
      CARLS_ASSIGN_OR_RETURN(const ShapeHandle values,
                             AppendDim(c, c->output(0)));
      c->set_output(1, values);
      c->set_output(5, c->Scalar());
      return absl::OkStatus();
    });

class ContentsOp : public ExportOp {
 public:
  explicit ContentsOp(tf::OpKernelConstruction* context) : ExportOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("with_tags", &with_tags_));
  }

 private:
  absl::Status Run(const Call& call) const override {
    KeyOutput keys;
    calls::Export rows = IntoOutputs(call, keys);
    CARLS_ASSIGN_OR_RETURN(rows.most, call.ReadScalar<int64_t>(1, "most"));
    CARLS_RETURN_IF_ERROR(CheckRange("most", rows.most, 0, kMaxCount));
    rows.with_counts = true;
    rows.with_tags = with_tags_;
    CARLS_RETURN_IF_ERROR(call.Run(rows));
    CARLS_RETURN_IF_ERROR(call.OutputCopy<int64_t>(2, rows.counts));
    const Keys tags = rows.tags.keys();
    CARLS_ASSIGN_OR_RETURN(
        const auto names,
        call.Output<tf::tstring>(3, {}, {static_cast<int64_t>(tags.size())}));
    std::copy(tags.begin(), tags.end(), names.begin());
    CARLS_RETURN_IF_ERROR(call.OutputCopy<int64_t>(4, rows.tag_starts));
    CARLS_RETURN_IF_ERROR(CheckOutputs(call, 5));
    return call.OutputScalar(5, rows.cosine);
  }

  bool with_tags_;
};
CARLS_REGISTER_KERNEL("CarlsContents", ContentsOp);

}  // namespace
}  // namespace carls
