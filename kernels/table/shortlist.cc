#include "kernels/table/shortlist.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/simd/screen.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

size_t LeastPatience(size_t k) { return 6 * k + 64; }
// Beyond this, the bounds are too loose for waiting to pay.
size_t MostPatience(size_t k) { return 64 * k + 2048; }

double WideDot(const float* a, const float* b, size_t dim) {
  double sum = 0;
  for (size_t i = 0; i < dim; ++i) sum += double{a[i]} * b[i];
  return sum;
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
    : ranking_(ranking), query_(query), patience_(LeastPatience(ranking.k)) {}

bool Shortlist::Better(Scored a, Scored b) const {
  if (a.score != b.score) return a.score > b.score;
  return KeyLess(ranking_.key_type, ranking_.rows.key(a.row),
                 ranking_.rows.key(b.row));
}

// Falls back on double precision where float32 runs out of range.
double Shortlist::Score(const float* row, float product) const {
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
  ScoreFrom(simd::RoughCutoff(bounds_.data(), bounds_.size(), ranking_.k));
  if (2 * offered_.size() > MostPatience(ranking_.k)) ScoreFrom(-kNoBound);
  patience_ = std::max(LeastPatience(ranking_.k), 2 * offered_.size());
}

void Shortlist::Settle() {
  Thin();
  ScoreFrom(-kNoBound);
}

void Shortlist::ScoreFrom(float least) {
  // These loops do not branch on a comparison, which would be mispredicted.
  std::vector<RowId> chosen(offered_.size());
  size_t count = 0;
  for (size_t i = 0; i < offered_.size(); ++i) {
    chosen[count] = offered_[i];
    count += bounds_[i] >= least;
  }
  chosen.resize(count);
  const auto& excluded = query_.excluded;
  if (!excluded.empty()) {
    chosen.erase(std::remove_if(chosen.begin(), chosen.end(),
                                [&](RowId row) {
                                  return std::binary_search(
                                      excluded.begin(), excluded.end(), row);
                                }),
                 chosen.end());
  }
  std::vector<const float*> rows(chosen.size());
  std::transform(chosen.begin(), chosen.end(), rows.begin(),
                 [&](RowId row) { return ranking_.rows.values(row); });
  rows_scored_ += rows.size();
  best_.reserve(best_.size() + rows.size());
  // In batches, so that a cosine finds its row still in cache.
  constexpr size_t kBatch = 64;
  float products[kBatch];
  for (size_t begin = 0; begin < rows.size(); begin += kBatch) {
    const size_t left = rows.size() - begin;
    simd::Dots(query_.values.data(), &rows[begin], std::min(left, kBatch), left,
               query_.values.size(), products);
    for (size_t i = 0; i < std::min(left, kBatch); ++i) {
      best_.push_back({Score(rows[begin + i], products[i]), chosen[begin + i]});
    }
  }
  if (!rows.empty()) Cut();

  count = 0;
  for (size_t i = 0; i < offered_.size(); ++i) {
    const float bound = bounds_[i];
    offered_[count] = offered_[i];
    bounds_[count] = bound;
    count += (bound < least) & (bound >= threshold_);
  }
  offered_.resize(count);
  bounds_.resize(count);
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
  Cut();
  const auto better = [this](Scored a, Scored b) { return Better(a, b); };
  std::sort(best_.begin(), best_.end(), better);
  best_.resize(std::min(best_.size(), ranking_.k));
  for (Scored& scored : best_)
    scored.score = static_cast<float>(scored.score * query_.unit);
  // At the ends of float32's range, that rounding makes new ties.
  if (!std::is_sorted(best_.begin(), best_.end(), better))
    std::sort(best_.begin(), best_.end(), better);
  return best_;
}

}  // namespace carls
