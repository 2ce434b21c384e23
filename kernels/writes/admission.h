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
            absl::Span<const Gradient> step, const Threads& threads)
      : sketch_(sketch),
        min_count_(min_count),
        step_(step),
        places_(step.size()) {
    absl::flat_hash_map<uint64_t, int32_t> numbers;
    for (size_t g = 0; g < step.size(); ++g) {
      if (!step[g].counted) continue;
      const Keys keys = step[g].keys.keys();
      places_[g] = rows.Find(keys, threads);
      for (size_t i = 0; i < keys.size(); ++i) {
        int32_t& place = places_[g][i];
        if (place != kNoRow) {
          place = kStored;
          continue;
        }
        const auto [entry, is_new] =
            numbers.try_emplace(Fingerprint(keys[i]), newcomers_.size());
        if (is_new) newcomers_.push_back({entry->first, 0, 0});
        ++newcomers_[place = entry->second].now;
      }
    }
    // In a loop of its own, where the cache misses overlap.
    for (Newcomer& key : newcomers_) {
      key.earlier = sketch.Estimate(key.fingerprint);
      lines_.push_back(sketch.LineOf(key.fingerprint));
    }
    sketch.Open(lines_);
    sketch.set_expected_lines(lines_.size());
  }

  ~Admission() {
    sketch_.set_expected_lines(0);
    sketch_.Close(lines_);
  }

  // The keys of step[gradient], with `padding` for those that must wait.
  std::vector<Key> Admitted(size_t gradient, Key padding) const {
    const Keys all = step_[gradient].keys.keys();
    std::vector<Key> keys(all.begin(), all.end());
    for (size_t i = 0; i < keys.size(); ++i) {
      const int32_t place = places_[gradient][i];
      if (place != kStored && !IsAdmitted(newcomers_[place])) keys[i] = padding;
    }
    return keys;
  }

  // Once the admitted keys have rows: moves their earlier counts there, and
  // counts the others. Enters what that does to the sketch in `changes`. Does
  // not throw.
  void Count(Rows& rows, ChangeSet& changes) {
    sketch_.set_expected_lines(0);
    for (const Newcomer& key : newcomers_) {
      // A full table gives no row even to a key that is admitted.
      const RowId row =
          IsAdmitted(key) ? rows.FindFingerprint(key.fingerprint) : kNoRow;
      sketch_.Add(key.fingerprint, row != kNoRow ? -key.earlier : key.now);
      if (row != kNoRow) rows.set_count(row, rows.count(row) + key.earlier);
    }
    changes.sketched = lines_;
    changes.all_sketched = sketch_.ForgetIfCrowded();
  }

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
