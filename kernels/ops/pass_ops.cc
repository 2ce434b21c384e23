// Ops that end a backward pass, and that step tables with a model's optimizer.

#include <string>
#include <vector>

#include "kernels/base/status.h"
#include "kernels/client/pass_end.h"
#include "kernels/ops/table_op.h"
#include "kernels/ops/tensors.h"
#include "tensorflow/core/framework/common_shape_fns.h"

namespace carls {
namespace {

// Ends a pass on the tables of one device. `tables` has one for each Use, and a
// row of `plan` its verdict, its owner, and `cosine` or -1.
//
// Under a `loss_scale` other than 1, a gradient that is not finite is routine:
// nothing trains, and `finite` is false. Else that is the `problem`.
//
// If the pass has other devices, all first run with `phase` "check", and then
// with "end" and what all found. The caller then raises the problem, which here
// could keep the others from ending.
REGISTER_OP("CarlsEndPass")
    .Input("tables: table_count * resource")
    .Input("tickets: table_count * int64")
    .Input("plan: int64")
    .Input("claims: int64")
    .Input("loss_scale: float")
    .Input("others_pass: bool")
    .Output("finite: bool")
    .Output("problem: string")
    .Attr("table_count: int >= 1")
    .Attr("phase: {'whole', 'check', 'end'}")
    .SetShapeFn(ScalarOutputs);

class EndPassOp : public TableOp {
 public:
  explicit EndPassOp(tf::OpKernelConstruction* context) : TableOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("phase", &phase_));
  }

 private:
  absl::StatusOr<std::vector<Use>> ReadUses(const Call& call) const {
    const size_t count = table_count();
    const auto plan = Values<int64_t>(call.input(2 * count));
    CARLS_RETURN_IF_ERROR(
        CheckRange("The size of plan", plan.size(), 3 * count, 3 * count));
    const auto claims = Values<int64_t>(call.input(2 * count + 1));
    CARLS_RETURN_IF_ERROR(
        CheckRange("The size of claims", claims.size(), count, count));
    std::vector<Use> uses;
    for (size_t i = 0; i < count; ++i) {
      const auto tickets = Values<int64_t>(call.input(count + i));
      const auto row = plan.subspan(3 * i, 3);
      if (tickets.empty()) return Invalid("A ticket is empty.");
      CARLS_RETURN_IF_ERROR(CheckRange("A claim", claims[i], 0, 3));
      CARLS_RETURN_IF_ERROR(CheckRange("A verdict", row[0], 0, 3));
      uses.push_back({&call.On(i).table(),
                      {tickets[0]},
                      Verdict{row[0]},
                      row[1],
                      Claim{claims[i]},
                      row[2] < 0 ? std::nullopt : std::optional(row[2] != 0)});
    }
    return uses;
  }

  absl::Status Run(const Call& call) const override {
    const int next = 2 * table_count() + 2;
    CARLS_ASSIGN_OR_RETURN(const auto uses, ReadUses(call));
    CARLS_ASSIGN_OR_RETURN(const float loss_scale,
                           call.ReadScalar<float>(next, "loss_scale"));
    CARLS_ASSIGN_OR_RETURN(const bool others_pass,
                           call.ReadScalar<bool>(next + 1, "others_pass"));
    CARLS_RETURN_IF_ERROR(CheckPositive("The loss scale", loss_scale));
    PassEnd end(uses, call.threads());
    const bool passes = others_pass && end.problem().empty();
    const bool raises =
        end.is_refused() || (loss_scale == 1 && !end.problem().empty());
    CARLS_RETURN_IF_ERROR(call.OutputScalar(0, passes));
    CARLS_RETURN_IF_ERROR(
        call.OutputScalar<tf::tstring>(1, raises ? end.problem() : ""));
    if (phase_ == "check") {
      end.Restage();
    } else if (passes) {
      end.Train(loss_scale);
      return FlushStepped(call, uses);
    } else if (!end.is_refused()) {
      end.Discard();
    }
    return raises && phase_ == "whole" ? Invalid(end.problem())
                                       : absl::OkStatus();
  }

  static absl::Status FlushStepped(const Call& call,
                                   absl::Span<const Use> uses) {
    TableResources stepped;
    for (size_t i = 0; i < uses.size(); ++i) {
      if (uses[i].verdict != Verdict::kStep) continue;
      call.On(i).resource().Ref();
      stepped.emplace_back(&call.On(i).resource());
    }
    return FlushTables(stepped, call.threads());
  }

  std::string phase_;
};
CARLS_REGISTER_KERNEL("CarlsEndPass", EndPassOp);

// The same for the tables of loaded SavedModels, which Python does not know.
REGISTER_OP("CarlsEndStrays")
    .Input("loss_scale: float")
    .Attr("train: bool")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::NoOutputs);

class EndStraysOp : public FileOp {
 public:
  explicit EndStraysOp(tf::OpKernelConstruction* context) : FileOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("train", &train_));
  }

 private:
  absl::Status Run(tf::OpKernelContext* context) const override {
    const TableResources resources = TakeTablesWithStrays();
    if (resources.empty()) return absl::OkStatus();
    const Call call(context, resources, nullptr);
    CARLS_ASSIGN_OR_RETURN(const float loss_scale,
                           call.ReadScalar<float>(0, "loss_scale"));
    std::vector<Use> uses;
    for (const auto& resource : resources)
      uses.push_back(
          {&resource->table(), {}, train_ ? Verdict::kStep : Verdict::kDrop});
    PassEnd end(uses, call.threads());
    if (!end.problem().empty())
      return loss_scale == 1 ? Invalid(end.problem()) : absl::OkStatus();
    end.Train(loss_scale);
    return call.FlushAll();
  }

  bool train_;
};
CARLS_REGISTER_KERNEL("CarlsEndStrays", EndStraysOp);

// Does an optimizer's `action` on the tables of one device: see WaitingStep.
// All but "discard" first gather, and multiply what they gather by `unscale`.
// "norm" gives each table's squared norm. "step" takes a Steering for each from
// the rows of `steering`.
REGISTER_OP("CarlsSteer")
    .Input("tables: table_count * resource")
    .Input("optimizer: int64")
    .Input("owners: int64")
    .Input("unscale: float")
    .Input("steering: float")
    .Output("squared_norms: double")
    .Attr("table_count: int >= 1")
    .Attr("action: {'gather', 'norm', 'step', 'discard'}")
    .SetShapeFn(VectorOutputs);

class SteerOp : public TableOp {
 public:
  explicit SteerOp(tf::OpKernelConstruction* context) : TableOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("action", &action_));
  }

 private:
  absl::Status Run(const Call& call) const override {
    const int64_t count = table_count();
    CARLS_ASSIGN_OR_RETURN(const int64_t optimizer,
                           call.ReadScalar<int64_t>(count, "optimizer"));
    const auto owners = Values<int64_t>(call.input(count + 1));
    CARLS_ASSIGN_OR_RETURN(const float unscale,
                           call.ReadScalar<float>(count + 2, "unscale"));
    const auto steering = Values<float>(call.input(count + 3));
    const int64_t needed = action_ == "step" ? 3 * count : 0;
    CARLS_RETURN_IF_ERROR(
        CheckRange("The size of steering", steering.size(), needed, needed));
    CARLS_ASSIGN_OR_RETURN(const auto norms,
                           call.Output<double>(0, {}, {count}));
    for (int64_t t = 0; t < count; ++t) {
      Client& table = call.On(t).table();
      norms[t] = 0;
      if (action_ == "discard") {
        table.waiting().DiscardUngathered(owners);
        continue;
      }
      table.waiting().Gather(optimizer, owners, unscale, call.threads());
      if (action_ == "norm") {
        CARLS_ASSIGN_OR_RETURN(const double norm,
                               table.GatheredNorm(optimizer, call.threads()));
        norms[t] = norm * norm;
      } else if (action_ == "step") {
        const auto own = steering.subspan(3 * t, 3);
        table.waiting().ReleaseGathered(optimizer, {own[0], own[1], own[2]});
      }
    }
    return action_ == "step" ? call.FlushAll() : absl::OkStatus();
  }

  std::string action_;
};
CARLS_REGISTER_KERNEL("CarlsSteer", SteerOp);

// Passes on a result that has no gradient. Its gradient in Python says so, and
// `anchor` and `inputs` make a tape ask for that.
REGISTER_OP("CarlsUndifferentiated")
    .Input("values: float")
    .Input("anchor: float")
    .Input("inputs: float")
    .Output("same: float")
    .Attr("message: string")
    .SetShapeFn(tf::shape_inference::UnchangedShape);

class UndifferentiatedOp : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(tf::OpKernelContext* context) override {
    context->set_output(0, context->input(0));
  }
};
CARLS_REGISTER_KERNEL("CarlsUndifferentiated", UndifferentiatedOp);

}  // namespace
}  // namespace carls
