#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "absl/types/span.h"
#include "kernels/base/memory.h"
#include "kernels/index/tally.h"
#include "kernels/scan/query.h"
#include "kernels/scan/shortlist.h"
#include "kernels/search/outlook.h"
#include "kernels/simd/screen.h"
#include "kernels/simd/vectors.h"

namespace carls {

// Short rounds keep the threshold up to date, but share less of their reading.
inline constexpr size_t kFirstCells = 4, kGrowth = 5;

// About what most searches end up with.
inline constexpr float kFirstCaution = 3.5;

// Chooses the cells that one query visits, a round at a time. They come by
// falling promise, until the rest promise less than the query has found. See
// index/tally.h.
class Route {
 public:
  // Room for one number and one promise of each cell. Routes on one thread may
  // share it.
  struct Scratch {
    explicit Scratch(size_t cells) : numbers(cells), promises(cells) {}
    Buffer<int32_t> numbers;
    Buffer<float> promises;
  };

  // What `products` points to must outlive it.
  Route(const Ranking& ranking, const Outlook& outlook, Products products)
      : outlook_(outlook),
        products_(products),
        step_(StepFor(kFirstCaution)),
        // Enough for a first threshold.
        round_cells_(std::max<size_t>(
            kFirstCells,
            8 * ranking.k * outlook.size() / ranking.rows.size())) {}

  Products products() const { return products_; }
  absl::Span<const int32_t> visited() const { return visited_; }

  // It ends after its first round, unless this gives it a step to go on at.
  void Proceed(int step, float most_on_rim) {
    step_ = step;
    most_on_rim_ = most_on_rim;
    ended_ = false;
  }

  // The next round's cells, once `shortlist` has met those before. There are
  // none at the end, and if it has proceeded, the shortlist is then settled.
  absl::Span<const int32_t> Next(Shortlist& shortlist, Scratch& scratch) {
    if (ended_) return {};
    if (visited_.empty()) {
      ended_ = true;
      Gather(-INFINITY, scratch);
      return Take();
    }
    shortlist.Raise();
    if (gathered_) {
      simd::KeepBetween(left_, std::min(shortlist.threshold(), FLT_MAX),
                        taken_);
    } else {
      Gather(shortlist.threshold(), scratch);
    }
    while (left_.count == 0) {
      shortlist.Settle();
      ended_ = step_ + kRimSteps >= kCautionSteps || !IsMuchOnRim(shortlist);
      if (ended_) return {};
      step_ += kRimSteps;
      Gather(shortlist.threshold(), scratch);
    }
    return Take();
  }

 private:
  // Finds the cells that are not visited and promise at least `threshold`.
  void Gather(float threshold, Scratch& scratch) {
    if (!visited_.empty()) outlook_.Extend(products_, threshold);
    outlook_.Promise(products_, CautionAt(step_), scratch.promises.data());
    // No threshold lets these pass.
    for (int32_t cell : visited_) scratch.promises[cell] = NAN;
    left_ = {scratch.numbers.data(), scratch.promises.data(), products_.count};
    std::iota(left_.rows, left_.rows + left_.count, 0);
    if (visited_.empty()) return;
    simd::KeepBetween(left_, std::min(threshold, FLT_MAX), INFINITY);
    numbers_.assign(left_.rows, left_.rows + left_.count);
    promises_.assign(left_.bounds, left_.bounds + left_.count);
    left_ = {numbers_.data(), promises_.data(), left_.count};
    gathered_ = true;
  }

  // Visits the best of those that are left.
  absl::Span<const int32_t> Take() {
    taken_ = simd::RoughCutoff(left_.bounds, left_.count, round_cells_);
    round_cells_ = std::min<size_t>(kGrowth * round_cells_, outlook_.size());
    const Buffer<int32_t> chosen(left_.count);
    const size_t count = simd::ListFrom(left_, taken_, chosen.data());
    visited_.insert(visited_.end(), chosen.data(), chosen.data() + count);
    return absl::MakeSpan(visited_).last(count);
  }

  bool IsMuchOnRim(const Shortlist& shortlist) const {
    const float inner = CautionAt(step_ - kRimSteps);
    return outlook_.CountBelow(products_, inner, shortlist.best(),
                               shortlist.threshold()) >
           most_on_rim_ * shortlist.best().size();
  }

  const Outlook& outlook_;
  Products products_;
  float most_on_rim_ = 1;
  int step_;
  size_t round_cells_;
  bool gathered_ = false, ended_ = false;
  std::vector<int32_t> visited_;
  // The cells that it may yet visit, and those taken last, which promise at
  // least `taken_`.
  std::vector<int32_t> numbers_;
  std::vector<float> promises_;
  simd::Candidates left_ = {};
  float taken_ = 0;
};

}  // namespace carls
