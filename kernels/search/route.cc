#include "kernels/search/route.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "kernels/index/tally.h"
#include "kernels/simd/candidates.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

// Short rounds keep the threshold up to date, but share less of their reading.
constexpr size_t kFirstCells = 4, kGrowth = 5;
// About what most searches end up with.
constexpr float kFirstCaution = 3.5;

}  // namespace

Route::Route(const Ranking& ranking, const Outlook& outlook, Products products)
    : outlook_(outlook),
      products_(products),
      step_(StepFor(kFirstCaution)),
      // Enough for a first threshold.
      round_cells_(std::max<size_t>(
          kFirstCells, 8 * ranking.k * outlook.size() / ranking.rows.size())) {}

void Route::Proceed(int step, float most_on_rim) {
  step_ = step;
  most_on_rim_ = most_on_rim;
  ended_ = false;
}

void Route::Gather(float threshold, Scratch& scratch) {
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

absl::Span<const int32_t> Route::Take() {
  taken_ = simd::RoughCutoff(left_.bounds, left_.count, round_cells_);
  round_cells_ = std::min<size_t>(kGrowth * round_cells_, outlook_.size());
  const Buffer<int32_t> chosen(left_.count);
  const size_t count = simd::ListFrom(left_, taken_, chosen.data());
  visited_.insert(visited_.end(), chosen.data(), chosen.data() + count);
  return absl::MakeSpan(visited_).last(count);
}

bool Route::IsMuchOnRim(const Shortlist& shortlist) const {
  const float inner = CautionAt(step_ - kRimSteps);
  return outlook_.CountBelow(products_, inner, shortlist.best(),
                             shortlist.threshold()) >
         most_on_rim_ * shortlist.best().size();
}

absl::Span<const int32_t> Route::Next(Shortlist& shortlist, Scratch& scratch) {
  if (ended_) return {};
  if (visited_.empty()) {
    ended_ = true;
    Gather(-INFINITY, scratch);
    return Take();
  }
  shortlist.Raise();
  if (gathered_) {
    simd::KeepBetween(left_, std::min(shortlist.threshold(), FLT_MAX), taken_);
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

}  // namespace carls
