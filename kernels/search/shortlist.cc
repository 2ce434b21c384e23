#include "kernels/search/shortlist.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/rows/row_storage.h"
#include "kernels/simd/screen.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

size_t LeastBacklog(size_t k) { return 10 * k + 64; }
// Beyond this, the bounds are too loose for waiting to pay.
size_t MostBacklog(size_t k) { return 64 * k + 2048; }

using simd::WideDot;

// As std::sort, for an order that puts higher scores first. A counting sort
// into ranges of scores leaves few comparisons to be mispredicted.
template <class Better>
void SortByScore(std::vector<Shortlist::Scored>& list, const Better& better) {
  double most = -HUGE_VAL, least = HUGE_VAL;
  for (const Shortlist::Scored& scored : list) {
    most = std::max(most, scored.score);
    least = std::min(least, scored.score);
  }
  if (list.size() < 16 || !(most - least > 1e-200))
    return std::sort(list.begin(), list.end(), better);
  const size_t ranges = 4 * list.size();
  const double factor = ranges / (most - least);
  const auto range_of = [&](Shortlist::Scored scored) {
    return static_cast<int32_t>((most - scored.score) * factor);
  };
  std::vector<uint32_t> starts(ranges + 1);
  uint32_t fullest = 0;
  for (const auto& scored : list)
    fullest = std::max(fullest, ++starts[range_of(scored)]);
  if (fullest > 32) return std::sort(list.begin(), list.end(), better);
  std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), 0u);
  std::vector<Shortlist::Scored> sorted(list.size());
  for (const auto& scored : list) sorted[starts[range_of(scored)]++] = scored;
  for (size_t i = 0, j; i < list.size(); list[j] = sorted[i++]) {
    for (j = i; j > 0 && better(sorted[i], list[j - 1]); --j)
      list[j] = list[j - 1];
  }
}

}  // namespace

Query::Query(absl::Span<const float> input, bool cosine,
             std::vector<RowId> excluded_rows)
    : values(input.size()), excluded(std::move(excluded_rows)) {
  std::sort(excluded.begin(), excluded.end());
  const double norm =
      std::sqrt(WideDot(input.data(), input.data(), input.size()));
  int exponent;
  std::frexp(norm, &exponent);
  unit = cosine ? 1 : std::ldexp(1.0, exponent);
  const double factor = cosine && norm > 0 ? 1 / norm : 1 / unit;
  for (size_t i = 0; i < input.size(); ++i) values[i] = input[i] * factor;
}

Shortlist::Shortlist(const Ranking& ranking, const Query& query)
    : ranking_(ranking), query_(query) {
  SetBacklog(LeastBacklog(ranking.k));
}

void Shortlist::SetBacklog(size_t backlog) {
  backlog_ = backlog;
  const size_t room =
      std::min(backlog + simd::kMostScreenRows, ranking_.candidates);
  if (room <= rows_.size()) return;
  Buffer<RowId> rows(room);
  Buffer<float> bounds(room);
  std::copy_n(waiting_.rows, waiting_.count, rows.data());
  std::copy_n(waiting_.bounds, waiting_.count, bounds.data());
  rows_ = std::move(rows);
  bounds_ = std::move(bounds);
  waiting_ = {rows_.data(), bounds_.data(), waiting_.count};
}

bool Shortlist::Better(Scored a, Scored b) const {
  if (a.score != b.score) return a.score > b.score;
  return KeyLess(ranking_.key_type, ranking_.rows.key(a.row),
                 ranking_.rows.key(b.row));
}

// Falls back on double precision where float32 runs out of range.
inline double Shortlist::Score(const float* row, float product) const {
  const size_t dim = query_.values.size();
  const auto wide_product = [&] {
    return WideDot(query_.values.data(), row, dim);
  };
  if (!ranking_.cosine) {
    const bool in_range =
        product == 0 || (std::abs(product) > 1e-30f && std::isfinite(product));
    return in_range ? product : wide_product();
  }
  float square;
  simd::Dots(row, &row, 1, 1, dim, &square);
  const float norm = std::sqrt(square);
  if (simd::IsModerate(norm)) return std::clamp(product / norm, -1.0f, 1.0f);
  const double wide_norm = std::sqrt(WideDot(row, row, dim));
  return wide_norm == 0 ? 0
                        : std::clamp<float>(wide_product() / wide_norm, -1, 1);
}

void Shortlist::Thin() {
  ScoreFrom(simd::RoughCutoff(waiting_.bounds, waiting_.count, ranking_.k));
  if (2 * waiting_.count > MostBacklog(ranking_.k)) ScoreFrom(-kNoBound);
  SetBacklog(std::max(LeastBacklog(ranking_.k), 2 * waiting_.count));
}

void Shortlist::Settle() {
  ScoreFrom(simd::RoughCutoff(waiting_.bounds, waiting_.count, ranking_.k));
  ScoreFrom(-kNoBound);
}

void Shortlist::ScoreFrom(float least) {
  const Buffer<RowId> chosen(waiting_.count);
  RowId* end = chosen.data() + simd::ListFrom(waiting_, least, chosen.data());
  if (const auto& excluded = query_.excluded; !excluded.empty()) {
    end = std::remove_if(chosen.data(), end, [&](RowId row) {
      return std::binary_search(excluded.begin(), excluded.end(), row);
    });
  }
  if (end != chosen.data()) {
    ScoreRows(absl::MakeSpan(chosen.data(), end));
    Cut();
  }
  simd::KeepBetween(waiting_, threshold_, least);
}

void Shortlist::ScoreRows(absl::Span<const RowId> rows) {
  const RowStorage::Reader reader(ranking_.rows.storage());
  const Buffer<const float*> values(rows.size());
  std::transform(rows.begin(), rows.end(), values.begin(),
                 [&](RowId row) { return reader.Row(row); });
  rows_scored_ += rows.size();
  best_.resize(best_.size() + rows.size());
  Scored* scored = &best_[best_.size() - rows.size()];
  // In batches, so that a cosine finds its row still in cache.
  constexpr size_t kBatch = 128;
  float products[kBatch];
  for (size_t begin = 0; begin < rows.size(); begin += kBatch) {
    const size_t left = rows.size() - begin;
    simd::Dots(query_.values.data(), &values[begin], std::min(left, kBatch),
               left, query_.values.size(), products);
    for (size_t i = 0; i < std::min(left, kBatch); ++i)
      *scored++ = {Score(values[begin + i], products[i]), rows[begin + i]};
  }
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
  std::nth_element(best_.begin(), best_.begin() + (k - 1), best_.end(),
                   [this](Scored a, Scored b) { return Better(a, b); });
  threshold_ = best_[k - 1].score;
  best_.resize(k);
}

void Shortlist::Merge(const Shortlist& other) {
  best_.insert(best_.end(), other.best_.begin(), other.best_.end());
}

absl::Span<const Shortlist::Scored> Shortlist::Finish() {
  if (best_.size() > ranking_.k + ranking_.k / 4) Cut();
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
