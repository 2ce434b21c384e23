// What becomes of the staged gradients when a backward pass ends.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/types/span.h"
#include "kernels/client/client.h"
#include "kernels/client/waiting_step.h"

namespace carls {

// carls_ops/_training/verdicts.py has the same numbers.
enum class Verdict : int64_t { kDrop, kStep, kWait, kRefuse };

// What is known of the optimizer that a waiting gradient is for.
// carls_ops/_training/steering.py has the same numbers.
enum class Claim : int64_t {
  // The table's next call applies the gradient, unless the optimizer is first.
  kUnlikely,
  // It is held. If the optimizer has not come by the next pass, it waits again.
  kLikely,
  // The graph goes on to give the optimizer a sum of passes, so all are held.
  kOfAll,
  // The graph gives it this pass's gradients or none, so earlier ones go.
  kOfLatest,
};

// One table's part in one forward call.
struct Use {
  Client* table;
  Ticket ticket;
  Verdict verdict;
  // Names the layer whose optimizer may gather a gradient that waits.
  int64_t owner = 0;
  Claim claim = Claim::kUnlikely;
  // Gradient::cosine, which a loss that is made of lookups cannot set itself.
  std::optional<bool> cosine = {};
};

// Takes the gradients out of staging. They go with it, unless it passes them
// on. All tables of a pass train, or none.
class PassEnd {
 public:
  PassEnd(absl::Span<const Use> uses, const Threads& threads);

  // Why no table may train, or nothing.
  const std::string& problem() const { return problem_; }
  bool is_refused() const { return refused_; }

  // One of these three ends it. Restage leaves all as it was.
  void Restage();
  // Also drops what the pass's thread had left waiting.
  void Discard();
  void Train(float loss_scale);

 private:
  const Threads& threads_;
  std::vector<std::pair<Use, std::vector<Gradient>>> unstaged_;
  std::string problem_;
  bool refused_ = false;
};

std::string UnaskedGradientMessage(absl::string_view table_name);

}  // namespace carls
