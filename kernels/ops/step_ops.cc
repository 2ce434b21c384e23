// Ops that apply and watch the waiting step.

#include "kernels/ops/table_op.h"

namespace carls {
namespace {

CARLS_OP(CarlsFlush, TableOp, Inputs(kTable)) { call.FlushAll(); }

// Stored graphs run these two after a Keras optimizer's step.
CARLS_OP(CarlsConfirm, TableOp, Inputs(kTable)) { call.FlushAll(); }
CARLS_OP(CarlsConfirmAll, TableOp, Inputs(kTables),
         Attrs(kTableCount, "send: bool")) {
  call.FlushAll();
}

CARLS_OP(CarlsApplyGradients, TableOp, Inputs(kTable, "scale: float")) {
  call.client().ApplyWaiting(call.ReadScalar("scale"), call.threads());
}

CARLS_OP(CarlsGradientNorm, TableOp, Inputs(kTable), Outputs("norm: float"),
         Shapes(kScalar)) {
  const float norm = call.client().WaitingNorm(call.threads());
  call.OutputScalars(0, norm);
}

CARLS_OP(CarlsSetLearningRate, TableOp,
         Inputs(kTable, "learning_rate: float")) {
  call.Run(calls::SetLearningRate{call.ReadScalar("learning_rate")});
  call.client().rate_factor() = 1;
}

// See Client::rate_factor.
CARLS_OP(CarlsRateFactor, TableOp, Inputs(kTable), Outputs("factor: float"),
         Shapes(kScalar)) {
  call.OutputScalars(0, call.client().rate_factor().load());
}

// See Client::TakeOwn. The bytes are int64, which collective ops can carry.
CARLS_OP(CarlsTakeOwn, TableOp, Inputs(kTable), Outputs("taken: int64"),
         Shapes(kVector)) {
  const std::string taken = call.client().TakeOwn(call.remote().client_id());
  const int64_t size = taken.size() / sizeof(int64_t);
  taken.copy(reinterpret_cast<char*>(call.Output<int64_t>(0, {size}).data()),
             taken.size());
}

CARLS_OP(CarlsQueueJoint, TableOp, Inputs(kTable, "taken: int64")) {
  call.client().QueueJoint(call.Bytes("taken"), call.threads());
}

// See Client::TakeReport.
CARLS_OP(CarlsExchangeReport, TableOp, Inputs(kTable, "want_next: bool"),
         Outputs("values: float", "gradients: float", "updates: float"),
         Shapes(AnyShape)) {
  const StepReport report = call.client().TakeReport(
      call.ReadScalar<bool>("want_next"), call.threads());
  call.OutputCopy<float>(0, report.values.span());
  call.OutputCopy<float>(1, report.gradients.span());
  call.OutputCopy<float>(2, report.updates.span());
}

}  // namespace
}  // namespace carls
