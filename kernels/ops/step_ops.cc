// Ops that apply and watch the waiting step.

#include <string>
#include <vector>

#include "kernels/base/memory.h"
#include "kernels/base/status.h"
#include "kernels/model/step_report.h"
#include "kernels/ops/table_op.h"
#include "kernels/ops/tensors.h"
#include "kernels/remote/remote_store.h"
#include "kernels/store/calls.h"
#include "tensorflow/core/framework/common_shape_fns.h"

namespace carls {
namespace {

REGISTER_OP("CarlsFlush")
    .Input("table: resource")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class FlushOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override { return call.FlushAll(); }
};
CARLS_REGISTER_KERNEL("CarlsFlush", FlushOp);

// Stored graphs run these two after a Keras optimizer's step.
REGISTER_OP("CarlsConfirm")
    .Input("table: resource")
    .SetShapeFn(tf::shape_inference::NoOutputs);
CARLS_REGISTER_KERNEL("CarlsConfirm", FlushOp);

REGISTER_OP("CarlsConfirmAll")
    .Input("tables: table_count * resource")
    .Attr("table_count: int >= 1")
    .Attr("send: bool")
    .SetShapeFn(tf::shape_inference::NoOutputs);
CARLS_REGISTER_KERNEL("CarlsConfirmAll", FlushOp);

REGISTER_OP("CarlsApplyGradients")
    .Input("table: resource")
    .Input("scale: float")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class ApplyGradientsOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const float scale,
                           call.ReadScalar<float>(1, "scale"));
    return call.table().ApplyWaiting(scale, call.threads());
  }
};
CARLS_REGISTER_KERNEL("CarlsApplyGradients", ApplyGradientsOp);

REGISTER_OP("CarlsGradientNorm")
    .Input("table: resource")
    .Output("norm: float")
    .SetShapeFn(ScalarOutputs);

class GradientNormOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const double norm,
                           call.table().WaitingNorm(call.threads()));
    return call.OutputScalar<float>(0, norm);
  }
};
CARLS_REGISTER_KERNEL("CarlsGradientNorm", GradientNormOp);

REGISTER_OP("CarlsSetLearningRate")
    .Input("table: resource")
    .Input("learning_rate: float")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class SetLearningRateOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const float rate,
                           call.ReadScalar<float>(1, "learning_rate"));
    CARLS_RETURN_IF_ERROR(call.Run(calls::SetLearningRate{rate}));
    call.table().rate_factor() = 1;
    return absl::OkStatus();
  }
};
CARLS_REGISTER_KERNEL("CarlsSetLearningRate", SetLearningRateOp);

// See Client::rate_factor.
REGISTER_OP("CarlsRateFactor")
    .Input("table: resource")
    .Output("factor: float")
    .SetShapeFn(ScalarOutputs);

class RateFactorOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    return call.OutputScalar<float>(0, call.table().rate_factor());
  }
};
CARLS_REGISTER_KERNEL("CarlsRateFactor", RateFactorOp);

// See Client::TakeOwn. The bytes are int64, which collective ops can carry.
REGISTER_OP("CarlsTakeOwn")
    .Input("table: resource")
    .Output("taken: int64")
    .SetShapeFn(VectorOutputs);

class TakeOwnOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const RemoteStore* store, call.remote());
    const std::string taken = call.table().TakeOwn(store->client_id());
    CARLS_ASSIGN_OR_RETURN(
        const auto output,
        call.Output<int64_t>(
            0, {}, {static_cast<int64_t>(taken.size() / sizeof(int64_t))}));
    taken.copy(reinterpret_cast<char*>(output.data()), taken.size());
    return absl::OkStatus();
  }
};
CARLS_REGISTER_KERNEL("CarlsTakeOwn", TakeOwnOp);

REGISTER_OP("CarlsQueueJoint")
    .Input("table: resource")
    .Input("taken: int64")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class QueueJointOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    return call.table().QueueJoint(call.input(1).tensor_data(), call.threads());
  }
};
CARLS_REGISTER_KERNEL("CarlsQueueJoint", QueueJointOp);

// See Client::TakeReport.
REGISTER_OP("CarlsExchangeReport")
    .Input("table: resource")
    .Input("want_next: bool")
    .Output("values: float")
    .Output("gradients: float")
    .Output("updates: float")
    .SetShapeFn(tf::shape_inference::UnknownShape);

class ExchangeReportOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const bool want_next,
                           call.ReadScalar<bool>(1, "want_next"));
    CARLS_ASSIGN_OR_RETURN(const StepReport report,
                           call.table().TakeReport(want_next, call.threads()));
    int index = 0;
    for (const Buffer<float>* part :
         {&report.values, &report.gradients, &report.updates})
      CARLS_RETURN_IF_ERROR(call.OutputCopy<float>(index++, part->span()));
    return absl::OkStatus();
  }
};
CARLS_REGISTER_KERNEL("CarlsExchangeReport", ExchangeReportOp);

}  // namespace
}  // namespace carls
