// Ops that apply and watch the waiting step.

#include "kernels/ops/table_op.h"

namespace carls {
namespace {

CARLS_TABLE_OP("CarlsFlush").SetShapeFn(Shapes());
// Stored graphs run these two after a Keras optimizer's step.
CARLS_TABLE_OP("CarlsConfirm").SetShapeFn(Shapes());
REGISTER_OP("CarlsConfirmAll")
    .Input("tables: table_count * resource")
    .Attr("table_count: int >= 1")
    .Attr("send: bool")
    .SetShapeFn(Shapes());

CARLS_KERNEL(CarlsFlush, TableOp) { call.FlushAll(); }
CARLS_REGISTER_KERNEL(CarlsConfirm, CarlsFlushKernel);
CARLS_REGISTER_KERNEL(CarlsConfirmAll, CarlsFlushKernel);

CARLS_TABLE_OP("CarlsApplyGradients")
    .Input("scale: float")
    .SetShapeFn(Shapes());

CARLS_KERNEL(CarlsApplyGradients, TableOp) {
  Raise(call.client().ApplyWaiting(call.ReadScalar<float>(1, "scale"),
                                   call.threads()));
}

CARLS_TABLE_OP("CarlsGradientNorm")
    .Output("norm: float")
    .SetShapeFn(Shapes(kScalar));

CARLS_KERNEL(CarlsGradientNorm, TableOp) {
  const float norm = ValueOf(call.client().WaitingNorm(call.threads()));
  call.OutputScalars(0, norm);
}

CARLS_TABLE_OP("CarlsSetLearningRate")
    .Input("learning_rate: float")
    .SetShapeFn(Shapes());

CARLS_KERNEL(CarlsSetLearningRate, TableOp) {
  call.Run(calls::SetLearningRate{call.ReadScalar<float>(1, "learning_rate")});
  call.client().rate_factor() = 1;
}

// See Client::rate_factor.
CARLS_TABLE_OP("CarlsRateFactor")
    .Output("factor: float")
    .SetShapeFn(Shapes(kScalar));

CARLS_KERNEL(CarlsRateFactor, TableOp) {
  call.OutputScalars(0, call.client().rate_factor().load());
}

// See Client::TakeOwn. The bytes are int64, which collective ops can carry.
CARLS_TABLE_OP("CarlsTakeOwn")
    .Output("taken: int64")
    .SetShapeFn(Shapes(kVector));

CARLS_KERNEL(CarlsTakeOwn, TableOp) {
  const std::string taken = call.client().TakeOwn(call.remote().client_id());
  const int64_t size = taken.size() / sizeof(int64_t);
  taken.copy(reinterpret_cast<char*>(call.Output<int64_t>(0, {size}).data()),
             taken.size());
}

CARLS_TABLE_OP("CarlsQueueJoint").Input("taken: int64").SetShapeFn(Shapes());

CARLS_KERNEL(CarlsQueueJoint, TableOp) {
  Raise(call.client().QueueJoint(call.input(1).tensor_data(), call.threads()));
}

// See Client::TakeReport.
CARLS_TABLE_OP("CarlsExchangeReport")
    .Input("want_next: bool")
    .Output("values: float")
    .Output("gradients: float")
    .Output("updates: float")
    .SetShapeFn(Shapes(AnyShape));

CARLS_KERNEL(CarlsExchangeReport, TableOp) {
  const StepReport report = ValueOf(call.client().TakeReport(
      call.ReadScalar<bool>(1, "want_next"), call.threads()));
  call.OutputCopy<float>(0, report.values.span());
  call.OutputCopy<float>(1, report.gradients.span());
  call.OutputCopy<float>(2, report.updates.span());
}

}  // namespace
}  // namespace carls
