// Ops that end a backward pass, and that apply and watch the waiting step.

#include "kernels/client/pass_end.h"
#include "kernels/ops/table_op.h"

namespace carls {
namespace {

std::vector<Use> ReadUses(const Call& call) {
  const size_t count = call.table_count();
  const auto plan = call.Values<int64_t>("plan", 3 * count);
  const auto claims = call.Values<int64_t>("claims", count);
  std::vector<Use> uses;
  for (size_t i = 0; i < count; ++i) {
    const auto tickets = call.Values<int64_t>({"tickets", i});
    const auto row = plan.subspan(3 * i, 3);
    if (tickets.empty()) Refuse("A ticket is empty.");
    CheckRange("A claim", claims[i], 0, 3);
    CheckRange("A verdict", row[0], 0, 3);
    uses.push_back({&call.table(i).client(),
                    {tickets[0]},
                    Verdict{row[0]},
                    row[1],
                    Claim{claims[i]},
                    row[2] < 0 ? std::nullopt : std::optional(row[2] != 0)});
  }
  return uses;
}

// Ends a pass on the tables of one device. `tables` has one for each Use, and a
// row of `plan` its verdict, its owner, and `cosine` or -1.
//
// Under a `loss_scale` other than 1, a gradient that is not finite is routine:
// nothing trains, and `finite` is false. Else that is the `problem`.
//
// If the pass has other devices, all first run with `phase` "check", and then
// with "end" and what all found. The caller then raises the problem, which here
// could keep the others from ending.
CARLS_OP(CarlsEndPass, TableOp,
         Inputs(kTables, "tickets: table_count * int64", "plan: int64",
                "claims: int64", "loss_scale: float", "others_pass: bool"),
         Outputs("finite: bool", "problem: string"),
         Attrs(kTableCount, "phase: {'whole', 'check', 'end'}"),
         Shapes(kScalar)) {
  const std::string phase = call.Attr("phase");
  const std::vector<Use> uses = ReadUses(call);
  const float loss_scale = call.ReadScalar("loss_scale");
  const bool others_pass = call.ReadScalar<bool>("others_pass");
  CheckPositive("The loss scale", loss_scale);
  PassEnd end(uses, call.threads());
  const bool passes = others_pass && end.problem().empty();
  const bool raises =
      end.is_refused() || (loss_scale == 1 && !end.problem().empty());
  call.OutputScalars(0, passes, tf::tstring(raises ? end.problem() : ""));
  if (phase == "check") {
    end.Restage();
  } else if (passes) {
    end.Train(loss_scale);
    return call.FlushAll(
        [&](size_t i) { return uses[i].verdict == Verdict::kStep; });
  } else if (!end.is_refused()) {
    end.Discard();
  }
  if (raises && phase == "whole") Refuse(end.problem());
}

// The same for the tables of loaded SavedModels, which Python does not know.
CARLS_OP(CarlsEndStrays, PlainOp, Inputs("loss_scale: float"),
         Attrs("train: bool"), Stateful) {
  const TableResources resources = TakeTablesWithStrays();
  if (resources.empty()) return;
  const float loss_scale = call.ReadScalar("loss_scale");
  const Verdict verdict =
      call.Attr<bool>("train") ? Verdict::kStep : Verdict::kDrop;
  std::vector<Use> uses;
  for (const auto& resource : resources)
    uses.push_back({&resource->table.client(), {}, verdict});
  PassEnd end(uses, call.threads());
  if (!end.problem().empty() && loss_scale == 1) Refuse(end.problem());
  if (!end.problem().empty()) return;
  end.Train(loss_scale);
  Call(call.context(), resources, nullptr).FlushAll();
}

// Does an optimizer's `action` on the tables of one device: see WaitingStep.
// All but "discard" first gather, and multiply what they gather by `unscale`.
// "norm" gives each table's squared norm. "step" takes a Steering for each from
// the rows of `steering`.
CARLS_OP(CarlsSteer, TableOp,
         Inputs(kTables, "optimizer: int64", "owners: int64", "unscale: float",
                "steering: float"),
         Outputs("squared_norms: double"),
         Attrs(kTableCount, "action: {'gather', 'norm', 'step', 'discard'}"),
         Shapes(kVector)) {
  const std::string action = call.Attr("action");
  const int64_t count = table_count();
  const int64_t optimizer = call.ReadScalar<int64_t>("optimizer");
  const auto owners = call.Values<int64_t>("owners");
  const float unscale = call.ReadScalar("unscale");
  const auto steering =
      call.Values("steering", action == "step" ? 3 * count : 0);
  const auto norms = call.Output<double>(0, {count});
  for (int64_t t = 0; t < count; ++t) {
    Client& client = call.table(t).client();
    norms[t] = 0;
    if (action == "discard") {
      client.waiting().DiscardUngathered(owners);
      continue;
    }
    client.waiting().Gather(optimizer, owners, unscale, call.threads());
    if (action == "norm") {
      norms[t] = client.WaitingNorm(call.threads(), optimizer);
      norms[t] *= norms[t];
    } else if (action == "step") {
      const auto own = steering.subspan(3 * t, 3);
      client.waiting().ReleaseGathered(optimizer, {own[0], own[1], own[2]});
    }
  }
  if (action == "step") call.FlushAll();
}

// Passes on a result that has no gradient. Its gradient in Python says so, and
// `anchor` and `inputs` make a tape ask for that.
CARLS_OP(CarlsUndifferentiated, PlainOp,
         Inputs("values: float", "anchor: float", "inputs: float"),
         Outputs("same: float"), Attrs("message: string"),
         Shapes(AsInput("values"))) {
  call.context()->set_output(0, call.tensor("values"));
}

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
