#pragma once

#include <cstdint>
#include <vector>

#include "kernels/base/memory.h"
#include "kernels/base/threads.h"
#include "kernels/model/gradient.h"
#include "kernels/model/keys.h"
#include "kernels/rows/rows.h"
#include "kernels/rows/sketch.h"

namespace carls {

// Decides which of the unknown keys that a step counts have reached min_count.
// It changes nothing until Count, so a step that fails counts no key.
class Admission {
 public:
  Admission(Rows& rows, Sketch& sketch, int64_t min_count,
            absl::Span<const Gradient> step, const Threads& threads);
  ~Admission() { sketch_.Close(lines_); }

  // The most that the sketch takes after Count.
  int64_t SketchBytes() const { return sketch_.bytes(lines_.size()); }

  // The keys of step[gradient], with `padding` for those that must wait.
  std::vector<Key> Admitted(size_t gradient, Key padding) const;

  // Once the admitted keys have rows: moves their earlier counts there, and
  // counts the others. Enters what that does to the sketch in `changes`. Does
  // not throw.
  void Count(ChangeSet& changes);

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

  Rows& rows_;
  Sketch& sketch_;
  const int64_t min_count_;
  const absl::Span<const Gradient> step_;
  std::vector<Newcomer> newcomers_;
  std::vector<RowId> lines_;  // Theirs, in the sketch.
  // For each key of each counted gradient, its newcomer or kStored.
  std::vector<Buffer<int32_t>> places_;
};

}  // namespace carls
