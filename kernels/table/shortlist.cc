#include "kernels/table/shortlist.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/simd/screen.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

constexpr size_t kLargestBatch = 64;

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
    : ranking_(ranking),
      query_(query),
      batch_(std::clamp<size_t>(ranking.k / 2, 8, kLargestBatch)) {}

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

void Shortlist::ScoreOffered() {
  const float* rows[kLargestBatch] = {};
  float products[kLargestBatch];
  size_t count = 0;
  for (RowId row : offered_) {
    if (std::binary_search(query_.excluded.begin(), query_.excluded.end(), row))
      continue;
    rows[count] = ranking_.rows.values(row);
    offered_[count++] = row;
  }
  simd::Dots(query_.values.data(), rows, count, count, query_.values.size(),
             products);
  for (size_t i = 0; i < count; ++i) {
    const Scored scored = {Score(rows[i], products[i]), offered_[i]};
    if (worst_.row == kNoRow || Better(scored, worst_)) best_.push_back(scored);
  }
  offered_.clear();
  // Cutting takes time in proportion to k, so wait for a share of k.
  const size_t slack = worst_.row == kNoRow ? 0 : ranking_.k / 4 + 1;
  if (best_.size() >= ranking_.k + slack) Cut();
}

void Shortlist::Cut() {
  const auto last = best_.begin() + (ranking_.k - 1);
  std::nth_element(best_.begin(), last, best_.end(),
                   [this](Scored a, Scored b) { return Better(a, b); });
  worst_ = *last;
  threshold_ = worst_.score;
  best_.resize(ranking_.k);
}

void Shortlist::Merge(const Shortlist& other) {
  best_.insert(best_.end(), other.best_.begin(), other.best_.end());
}

absl::Span<const Shortlist::Scored> Shortlist::Finish() {
  if (best_.size() > ranking_.k) Cut();
  for (Scored& scored : best_)
    scored.score = static_cast<float>(scored.score * query_.unit);
  std::sort(best_.begin(), best_.end(),
            [this](Scored a, Scored b) { return Better(a, b); });
  return best_;
}

}  // namespace carls
