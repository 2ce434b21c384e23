#pragma once

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "kernels/index/search_index.h"
#include "kernels/model/keys.h"
#include "kernels/rows/instant.h"
#include "kernels/scan/filter.h"
#include "kernels/simd/vectors.h"

namespace carls {

struct Scored {
  double score;
  RowId row;
};

// What all queries of a search have in common.
struct Ranking {
  // These two need a reader of the rows.
  bool Before(Scored a, Scored b) const {
    return a.score != b.score ? a.score > b.score : KeyBefore(a.row, b.row);
  }
  bool KeyBefore(RowId a, RowId b) const {
    return KeyLess(key_type, rows.key(a), rows.key(b));
  }
  bool IsOutdated(RowId row) const { return lag && lag->Outdates(row); }
  // Whether a row of the cells may be in an answer.
  bool Admits(const Filter& filter, RowId row) const {
    return !IsOutdated(row) && filter.Passes(row);
  }
  size_t rows_in_cells() const { return lag ? lag->placed : rows.size(); }

  const Instant& rows;
  KeyType key_type;
  size_t k;
  bool cosine;
  // Unless it is 0, a score is the similarity over this, plus the row's bias.
  float temperature = 0;
  // Says which rows to pass over in the cells, if there are any.
  const SearchIndex::Lag* lag = nullptr;
};

struct Query {
  // Scales a finite `input` to a norm of zero or from 0.5 to 1, so that the
  // screens work on any size of it.
  Query(size_t number, absl::Span<const float> input, bool cosine,
        const Filter& filter, std::vector<RowId> excluded_rows,
        float temperature = 0)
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

  bool Excludes(RowId row) const {
    return std::binary_search(excluded.begin(), excluded.end(), row);
  }

  size_t number;  // In its request.
  std::vector<float> values;
  float norm;
  // Turns a score of `values` into one of the input. For dot products it is a
  // power of two, so the scaling rounds nothing.
  double unit;
  double bias_weight;  // What a bias of 1 adds to a score of `values`.
  const Filter* filter;
  std::vector<RowId> excluded;  // Sorted.
};

using Queries = absl::Span<const Query* const>;

// Takes a query's result: at most k rows, best first, with the scores of the
// original input. It is called from several threads at once.
using Answer = absl::FunctionRef<void(const Query&, absl::Span<const Scored>)>;

// Some rows' values, ready for many queries to score. Every score that a table
// returns is made here, so that no way of searching rounds differently.
class RowTile {
 public:
  static constexpr size_t kMostRows = 64;

  // Prefetches the rows after the first kMostRows, which it takes.
  RowTile(const Ranking& ranking, absl::Span<const RowId> rows)
      : cosine_(ranking.cosine),
        reader_(ranking.rows, rows.subspan(0, 2 * kMostRows)),
        rows_(rows.subspan(0, kMostRows)),
        known_(std::min(rows.size(), 2 * kMostRows)) {
    for (size_t i = 0; i < known_; ++i) values_[i] = reader_.Stored(rows[i]);
  }

  absl::Span<const RowId> rows() const { return rows_; }
  // Writes each row's score for `query.values`.
  // Falls back on double precision where float32 runs out of range.
  void Score(const Query& query, double* scores) {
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

 private:
  const bool cosine_;
  const Instant::Reader reader_;
  const absl::Span<const RowId> rows_;
  // How many of `values_` are known.
  size_t known_;
  bool measured_ = false;
  const void* values_[2 * kMostRows];
  float norms_[kMostRows], biases_[kMostRows];
};

}  // namespace carls
