#include "kernels/client/pass_end.h"

#include <map>
#include <utility>

#include "absl/strings/str_cat.h"

namespace carls {

PassEnd::PassEnd(absl::Span<const Use> uses, const Threads& threads)
    : uses_(uses), threads_(threads) {
  for (const Use& use : uses) {
    auto& own =
        gradients_.emplace_back(use.table->waiting().Unstage(use.ticket));
    if (use.verdict == Verdict::kDrop) own.clear();
    const std::string& name = use.table->options().name;
    for (const Gradient& gradient : own) {
      if (use.verdict != Verdict::kRefuse) {
        if (problem_.empty())
          problem_ = StatusOf([&] { gradient.CheckFinite(name); }).message();
      } else if (gradient.bound != 0) {
        // Zeros are what a function sends back for a result that goes unused.
        refused_ = true;
        problem_ = UnaskedGradientMessage(name);
      }
    }
  }
}

void PassEnd::Restage() {
  for (size_t i = 0; i < uses_.size(); ++i) {
    for (Gradient& gradient : gradients_[i])
      uses_[i].table->waiting().Stage(uses_[i].ticket, std::move(gradient),
                                      threads_);
  }
}

void PassEnd::Discard() {
  for (size_t i = 0; i < uses_.size(); ++i) {
    if (!gradients_[i].empty() && !uses_[i].table->auto_apply())
      uses_[i].table->waiting().DiscardOf(uses_[i].ticket.thread());
  }
}

void PassEnd::Train(float loss_scale) {
  for (const Use& use : uses_) {
    if (use.owner != 0 && use.claim != Claim::kOfAll)
      use.table->waiting().Release({use.ticket.thread(), use.owner},
                                   use.claim != Claim::kOfLatest);
  }
  std::map<Client*, Step> steps;
  for (size_t i = 0; i < uses_.size(); ++i) {
    const Use& use = uses_[i];
    if (use.verdict == Verdict::kRefuse) continue;
    for (Gradient& gradient : gradients_[i]) {
      if (loss_scale != 1) {
        gradient.Scale(1 / loss_scale);
        gradient.Measure(threads_);
      }
      gradient.sender.owner = use.owner;
      if (use.cosine) gradient.cosine = use.cosine;
    }
    if (use.verdict == Verdict::kStep && use.table->auto_apply()) {
      for (Gradient& gradient : gradients_[i])
        steps[use.table].gradients.push_back(std::move(gradient));
    } else {
      use.table->waiting().Wait(std::move(gradients_[i]),
                                use.claim != Claim::kUnlikely);
    }
  }
  for (auto& [table, step] : steps) table->waiting().MakeReady(std::move(step));
}

std::string UnaskedGradientMessage(absl::string_view table_name) {
  return absl::StrCat(
      "This gradient passes through table \"", table_name,
      "\", but was asked only for other variables. To train the table, ask for "
      "its variables too: tape.gradient(loss, [*variables, "
      "*table.trainable_variables]). To leave it as it is, freeze it: "
      "table.trainable = False, or `with table.frozen():`.");
}

}  // namespace carls
