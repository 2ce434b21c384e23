#include "kernels/scan/shortlist.h"

#include <algorithm>
#include <numeric>

#include "kernels/simd/screen.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

size_t LeastBacklog(size_t k) { return 10 * k + 64; }
// Beyond this, the bounds are too loose for waiting to pay.
size_t MostBacklog(size_t k) { return 64 * k + 2048; }

// As std::sort, for an order that puts higher scores first. A counting sort
// into ranges of scores leaves few comparisons to be mispredicted.
template <class Better>
void SortByScore(std::vector<Scored>& list, const Better& better) {
  double most = -HUGE_VAL, least = HUGE_VAL;
  for (const Scored& scored : list) {
    most = std::max(most, scored.score);
    least = std::min(least, scored.score);
  }
  if (list.size() < 16 || !(most - least > 1e-200))
    return std::sort(list.begin(), list.end(), better);
  const size_t ranges = 4 * list.size();
  const double factor = ranges / (most - least);
  const auto range_of = [&](Scored scored) {
    return static_cast<int32_t>((most - scored.score) * factor);
  };
  std::vector<uint32_t> starts(ranges + 1);
  uint32_t fullest = 0;
  for (const auto& scored : list)
    fullest = std::max(fullest, ++starts[range_of(scored)]);
  if (fullest > 32) return std::sort(list.begin(), list.end(), better);
  std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), 0u);
  std::vector<Scored> sorted(list.size());
  for (const auto& scored : list) sorted[starts[range_of(scored)]++] = scored;
  for (size_t i = 0, j; i < list.size(); list[j] = sorted[i++]) {
    for (j = i; j > 0 && better(sorted[i], list[j - 1]); --j)
      list[j] = list[j - 1];
  }
}

}  // namespace

void Shortlist::SetBacklog(size_t backlog) {
  backlog_ = std::max(backlog, LeastBacklog(ranking_.k));
  const size_t room =
      std::min(backlog_ + simd::kMostTileRows, ranking_.rows_in_cells());
  if (room <= rows_.size()) return;
  rows_.resize(room);
  bounds_.resize(room);
  waiting_ = {rows_.data(), bounds_.data(), waiting_.count};
}

void Shortlist::Sift() {
  if (query_.filter->passes_all() && !ranking_.lag) return;
  const Instant::Reader reader(ranking_.rows);
  size_t kept = sifted_;
  for (size_t i = sifted_; i < waiting_.count; ++i) {
    const RowId row = waiting_.rows[kept] = waiting_.rows[i];
    waiting_.bounds[kept] = waiting_.bounds[i];
    kept += ranking_.Admits(*query_.filter, row);
  }
  sifted_ = waiting_.count = kept;
}

size_t Shortlist::Raise() {
  if (waiting_.count == sifted_) return 0;
  Sift();
  size_t scored =
      ScoreFrom(simd::RoughCutoff(waiting_.bounds, waiting_.count, ranking_.k));
  if (2 * waiting_.count > MostBacklog(ranking_.k))
    scored += ScoreFrom(-INFINITY);
  SetBacklog(2 * waiting_.count);
  return scored;
}

void Shortlist::Settle() {
  Raise();
  ScoreFrom(-INFINITY);
}

size_t Shortlist::ScoreFrom(float least) {
  if (waiting_.count == 0) return 0;
  const Buffer<RowId> chosen(waiting_.count);
  RowId* end = chosen.data() + simd::ListFrom(waiting_, least, chosen.data());
  end = std::remove_if(chosen.data(), end,
                       [&](RowId row) { return query_.Excludes(row); });
  const absl::Span<const RowId> rows = absl::MakeSpan(chosen.data(), end);
  best_.resize(best_.size() + rows.size());
  Scored* scored = best_.data() + best_.size() - rows.size();
  for (size_t first = 0; first < rows.size(); first += RowTile::kMostRows) {
    RowTile tile(ranking_, rows.subspan(first));
    double scores[RowTile::kMostRows];
    tile.Score(query_, scores);
    for (size_t i = 0; i < tile.rows().size(); ++i)
      *scored++ = {scores[i], tile.rows()[i]};
  }
  Cut();
  simd::KeepBetween(waiting_, threshold_, least);
  sifted_ = waiting_.count;
  return rows.size();
}

void Shortlist::Offer(RowTile& tile, uint64_t late) {
  double scores[RowTile::kMostRows];
  tile.Score(query_, scores);
  const double tie = last_ ? last_->score : -HUGE_VAL;
  for (size_t i = 0; i < tile.rows().size(); ++i) {
    const Scored scored = {scores[i], tile.rows()[i]};
    if (static_cast<float>(scored.score) < threshold_) continue;
    if (scored.score <= tie && ((late >> i & 1) || Better(*last_, scored)))
      continue;
    if (query_.filter->Passes(scored.row) && !query_.Excludes(scored.row))
      best_.push_back(scored);
  }
  if (best_.size() >= 2 * ranking_.k + 16) Cut();
}

// Keeps the best k, and perhaps a few more.
void Shortlist::Cut() {
  const size_t k = ranking_.k;
  if (best_.size() < k) return;
  std::vector<float> scores(best_.size());
  std::transform(best_.begin(), best_.end(), scores.begin(),
                 [](Scored scored) { return scored.score; });
  threshold_ =
      std::max(threshold_, simd::RoughCutoff(scores.data(), scores.size(), k));
  size_t count = 0;
  for (size_t i = 0; i < best_.size(); ++i) {
    best_[count] = best_[i];
    count += scores[i] >= threshold_;
  }
  best_.resize(count);
  if (count <= k + k / 4) return;
  // Ties, which only the keys can break.
  const Instant::Reader reader(ranking_.rows);
  std::nth_element(best_.begin(), best_.begin() + (k - 1), best_.end(),
                   [this](Scored a, Scored b) { return Better(a, b); });
  last_ = best_[k - 1];
  threshold_ = last_->score;
  best_.resize(k);
}

void Shortlist::Merge(const Shortlist& other) {
  best_.insert(best_.end(), other.best_.begin(), other.best_.end());
  Cut();
}

absl::Span<const Scored> Shortlist::Finish() {
  if (best_.size() > ranking_.k + ranking_.k / 4) Cut();
  const Instant::Reader reader(ranking_.rows);
  const auto better = [this](Scored a, Scored b) { return Better(a, b); };
  SortByScore(best_, better);
  best_.resize(std::min(best_.size(), ranking_.k));
  for (Scored& scored : best_)
    scored.score = static_cast<float>(scored.score * query_.unit);
  // At the ends of float32's range, that rounding makes new ties.
  if (!std::is_sorted(best_.begin(), best_.end(), better))
    std::sort(best_.begin(), best_.end(), better);
  return best_;
}

}  // namespace carls
