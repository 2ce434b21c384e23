#include "kernels/client/pass_end.h"

#include <map>
#include <utility>

#include "absl/strings/str_cat.h"

namespace carls {

PassEnd::PassEnd(absl::Span<const Use> uses, const Threads& threads)
    : threads_(threads) {
  for (const Use& use : uses) {
    auto own = use.table->waiting().Unstage(use.ticket);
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
    unstaged_.emplace_back(use, std::move(own));
  }
}

void PassEnd::Restage() {
  for (auto& [use, gradients] : unstaged_) {
    for (Gradient& gradient : gradients)
      use.table->waiting().Stage(use.ticket, std::move(gradient), threads_);
  }
}

void PassEnd::Discard() {
  for (const auto& [use, gradients] : unstaged_) {
    if (!gradients.empty() && !use.table->auto_apply())
      use.table->waiting().DiscardOf(use.ticket.thread());
  }
}

void PassEnd::Train(float loss_scale) {
  for (const auto& [use, gradients] : unstaged_) {
    if (use.owner != 0 && use.claim != Claim::kOfAll)
      use.table->waiting().Release({use.ticket.thread(), use.owner},
                                   use.claim != Claim::kOfLatest);
  }
  std::map<Client*, Step> steps;
  for (auto& [use, gradients] : unstaged_) {
    if (use.verdict == Verdict::kRefuse) continue;
    const bool is_due =
        use.verdict == Verdict::kStep && use.table->auto_apply();
    for (Gradient& gradient : gradients) {
      gradient.Scale(1 / loss_scale, threads_);
      gradient.sender.owner = use.owner;
      if (use.cosine) gradient.cosine = use.cosine;
      if (is_due) steps[use.table].gradients.push_back(std::move(gradient));
    }
    if (!is_due)
      use.table->waiting().Wait(std::move(gradients),
                                use.claim != Claim::kUnlikely);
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
