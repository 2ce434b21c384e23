#pragma once

#include "kernels/model/gradient.h"
#include "kernels/rows/rows.h"
#include "kernels/rows/sketch.h"

namespace carls {

// Decides which of the unknown keys that a step counts have reached min_count.
// It changes nothing until Count, so a step that fails counts no key.
class Admission {
 public:
  Admission(const Rows& rows, Sketch& sketch, int64_t min_count,
            absl::Span<const Gradient> step, const Threads& threads);
  ~Admission() {
    sketch_.set_expected_lines(0);
    sketch_.Close(lines_);
  }

  // The keys of step[gradient], with `padding` for those that must wait.
  std::vector<Key> Admitted(size_t gradient, Key padding) const;

  // Once the admitted keys have rows: moves their earlier counts there, and
  // counts the others. Enters what that does to the sketch in `changes`. Does
  // not throw.
  void Count(Rows& rows, ChangeSet& changes);

 private:
  struct Newcomer {
    uint64_t fingerprint;
    int64_t earlier;
    int64_t now;
  };
  static constexpr int32_t kStored = -1;

  bool IsAdmitted(const Newcomer& key) const {
    return key.earlier + key.now >= min_count_;
  }

  Sketch& sketch_;
  const int64_t min_count_;
  const absl::Span<const Gradient> step_;
  std::vector<Newcomer> newcomers_;
  std::vector<RowId> lines_;  // Theirs, in the sketch.
  // For each key of each counted gradient, its newcomer or kStored.
  std::vector<Buffer<int32_t>> places_;
};

}  // namespace carls
