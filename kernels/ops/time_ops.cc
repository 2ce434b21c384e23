// Ops on a table's clock, and those that make it forget.

#include "kernels/base/status.h"
#include "kernels/ops/table_op.h"
#include "kernels/ops/tensors.h"
#include "kernels/store/calls.h"
#include "tensorflow/core/framework/common_shape_fns.h"

namespace carls {
namespace {

REGISTER_OP("CarlsLastSeen")
    .Input("table: resource")
    .Input("keys: key_type")
    .Output("times: int64")
    .Attr("key_type: {string, int64}")
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->input(1));
      return absl::OkStatus();
    });

class LastSeenOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto keys, call.ReadKeys(1, "keys"));
    CARLS_ASSIGN_OR_RETURN(const auto times,
                           call.Output<int64_t>(0, call.input(1).shape()));
    return call.Run(calls::LastSeen{keys, times});
  }
};
CARLS_REGISTER_KERNEL("CarlsLastSeen", LastSeenOp);

REGISTER_OP("CarlsSetClock")
    .Input("table: resource")
    .Input("value: int64")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class SetClockOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const int64_t value,
                           call.ReadScalar<int64_t>(1, "value"));
    return call.Run(calls::SetClock{value});
  }
};
CARLS_REGISTER_KERNEL("CarlsSetClock", SetClockOp);

// See calls::Prune.
REGISTER_OP("CarlsPrune")
    .Input("table: resource")
    .Input("before: int64")
    .Input("min_count: int64")
    .Output("removed: int64")
    .SetShapeFn(ScalarOutputs);

class PruneOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    calls::Prune prune;
    CARLS_ASSIGN_OR_RETURN(prune.seen_before,
                           call.ReadScalar<int64_t>(1, "before"));
    CARLS_ASSIGN_OR_RETURN(prune.min_count,
                           call.ReadScalar<int64_t>(2, "min_count"));
    CARLS_RETURN_IF_ERROR(call.Run(prune));
    return call.OutputScalar(0, prune.removed);
  }
};
CARLS_REGISTER_KERNEL("CarlsPrune", PruneOp);

REGISTER_OP("CarlsScaleCounts")
    .Input("table: resource")
    .Input("factor: double")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class ScaleCountsOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const double factor,
                           call.ReadScalar<double>(1, "factor"));
    return call.Run(calls::ScaleCounts{factor});
  }
};
CARLS_REGISTER_KERNEL("CarlsScaleCounts", ScaleCountsOp);

}  // namespace
}  // namespace carls
