#include "kernels/scan/query.h"

#include <cmath>
#include <utility>

#include "kernels/simd/vectors.h"

namespace carls {

Query::Query(size_t number, absl::Span<const float> input, bool cosine,
             const Filter& filter, std::vector<RowId> excluded_rows,
             float temperature)
    : number(number),
      values(input.size()),
      filter(&filter),
      excluded(std::move(excluded_rows)) {
  std::sort(excluded.begin(), excluded.end());
  const double given =
      std::sqrt(simd::WideDot(input.data(), input.data(), input.size()));
  const bool biased = temperature > 0;
  const double divisor =
      (cosine && given > 0 ? given : 1) * (biased ? temperature : 1);
  int exponent;
  std::frexp(given / divisor, &exponent);
  unit = cosine && !biased ? 1 : std::ldexp(1.0, exponent);
  bias_weight = biased / unit;
  const double factor = 1 / (divisor * unit);
  for (size_t i = 0; i < input.size(); ++i) values[i] = input[i] * factor;
  norm = given * factor;
}

RowTile::RowTile(const Ranking& ranking, absl::Span<const RowId> rows)
    : cosine_(ranking.cosine),
      reader_(ranking.rows, rows.subspan(0, 2 * kMostRows)),
      rows_(rows.subspan(0, kMostRows)),
      known_(std::min(rows.size(), 2 * kMostRows)) {
  for (size_t i = 0; i < known_; ++i) values_[i] = reader_.Stored(rows[i]);
}

// Falls back on double precision where float32 runs out of range.
void RowTile::Score(const Query& query, double* scores) {
  const float* const x = query.values.data();
  const size_t count = rows_.size(), dim = query.values.size();
  float products[kMostRows];
  const bool measures = cosine_ && !std::exchange(measured_, true);
  simd::Dots(x, reader_.View(values_), count, known_, products,
             measures ? norms_ : nullptr);
  for (size_t i = 0; measures && i < count; ++i)
    norms_[i] = std::sqrt(norms_[i]);
  for (size_t i = 0; query.bias_weight > 0 && known_ > 0 && i < count; ++i)
    biases_[i] = reader_.BiasOf(values_[i]);
  known_ = 0;  // They are in cache now.

  int unusual = 0;
  const auto is_usual = [&](size_t i) -> bool {
    if (cosine_) return simd::IsModerate(norms_[i]);
    const float size = std::abs(products[i]);
    return (size == 0) | ((size > 1e-30f) & (size < INFINITY));
  };
  for (size_t i = 0; i < count; ++i) {
    unusual |= !is_usual(i);
    scores[i] = cosine_ ? std::clamp(products[i] / norms_[i], -1.0f, 1.0f)
                        : products[i];
  }
  for (size_t i = 0; unusual && i < count; ++i) {
    if (is_usual(i)) continue;
    // A norm below zero notes a row of zeros.
    if (cosine_ && norms_[i] == 0 &&
        simd::MaxAbs(reader_.Row(rows_[i]), dim) == 0)
      norms_[i] = -1;
    if (cosine_ && norms_[i] < 0) {
      scores[i] = 0;
      continue;
    }
    const float* row = reader_.Row(rows_[i]);
    scores[i] = simd::WideDot(x, row, dim);
    if (cosine_)
      scores[i] = std::clamp<float>(
          scores[i] / std::sqrt(simd::WideDot(row, row, dim)), -1, 1);
  }
  // Rounded as the result will be, so that keys break the same ties.
  for (size_t i = 0; query.bias_weight > 0 && i < count; ++i)
    scores[i] = query.bias_weight *
                static_cast<float>(std::clamp<double>(
                    scores[i] * query.unit + biases_[i], -FLT_MAX, FLT_MAX));
}

}  // namespace carls
