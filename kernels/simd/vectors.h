// Arithmetic on rows of floats. Like everything in this folder, it takes any
// length and alignment, and its rounding depends on the instruction set alone.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/simd/value_type.h"

namespace carls::simd {

extern float (*Dot)(const float* a, const float* b, size_t dim);

// out[r] = x · rows[r] for r < count, and unless `squares` is null, squares[r]
// = rows[r] · rows[r]. Each is what Dot gives for the row as floats. Prefetches
// ahead, among the first `known` >= count rows.
extern void (*Dots)(const float* x, const StoredRows& rows, size_t count,
                    size_t known, float* out, float* squares);

// Exact.
extern void (*Widen)(ValueType type, const void* from, size_t count, float* to);
// The same for many rows. One that `streams` writes past the caches if it can.
extern void (*WidenRows)(const StoredRows& rows, size_t count, float* to,
                         bool streams);
// Rounds to the nearest, and to the even one of two.
extern void (*Narrow)(ValueType type, const float* from, size_t count,
                      void* to);

// Makes the values what they would read as once they were stored.
inline void Round(ValueType type, float* values, size_t count) {
  constexpr size_t kAtOnce = 128;
  float stored[kAtOnce];
  for (size_t i = 0; type != ValueType::kFloat32 && i < count; i += kAtOnce) {
    Narrow(type, values + i, std::min(kAtOnce, count - i), stored);
    Widen(type, stored, std::min(kAtOnce, count - i), values + i);
  }
}

// The largest absolute value: finite only if every value is.
extern float (*StoredMaxAbs)(ValueType type, const void* values, size_t count);
inline float MaxAbs(const float* values, size_t count) {
  return StoredMaxAbs(ValueType::kFloat32, values, count);
}

// In double precision, which no finite floats overflow. It is slow.
inline double WideDot(const float* a, const float* b, size_t dim) {
  double sum = 0;
  for (size_t i = 0; i < dim; ++i) sum += double{a[i]} * b[i];
  return sum;
}

// Whether float32 can square and sum a row of this norm or largest value.
inline bool IsModerate(float size) { return size > 1e-12f && size < 1e12f; }

// |row|, for any finite floats.
inline double Norm(const float* row, size_t dim) {
  const float norm = std::sqrt(Dot(row, row, dim));
  if (IsModerate(norm)) return norm;
  return MaxAbs(row, dim) == 0 ? 0 : std::sqrt(WideDot(row, row, dim));
}

// 1 / |row|, given its square in float32. A row of zeros counts as having norm
// 1: its cosines are 0, and a gradient can still move it.
inline double InverseNorm(const float* row, size_t dim, float square) {
  if (const float norm = std::sqrt(square); IsModerate(norm)) return 1 / norm;
  const double wide = WideDot(row, row, dim);
  return wide == 0 ? 1 : 1 / std::sqrt(wide);
}

// out = Σ weights[r] · rows[r], one row after the other.
extern void (*WeightedSum)(const StoredRows& rows, const float* weights,
                           size_t count, float* out);

// A stretch of the rows of some bags, which lie one after the other.
struct BagStretch {
  StoredRows rows;
  const float* weights;  // Or null, for ones.
  // The stretch has `count` rows, from number `first` on. Bag b has the numbers
  // from starts[b] up to starts[b + 1], and the first bag reaches past `first`.
  size_t first, count;
  const int64_t* starts;
};

// Adds the stretch's weighted rows to their bags' sums, one after the other. It
// starts the sum of each bag that starts here, but leaves an empty one alone.
extern void (*SumBags)(const BagStretch& bags, float* sums);

extern bool (*Contains)(const int64_t* values, size_t count, int64_t wanted);

// to = factor · from. The two may be the same array.
extern void (*Scale)(const float* from, float factor, size_t count, float* to);

// The same for a factor that float32 may not hold.
inline void WideScale(const float* from, double factor, size_t count,
                      float* to) {
  if (IsModerate(factor)) return Scale(from, factor, count, to);
  for (size_t i = 0; i < count; ++i) to[i] = from[i] * factor;
}

// As Scale for `count` rows, which lie so many floats apart, each with a
// factor.
extern void (*ScaleRows)(const float* from, size_t from_stride,
                         const float* factors, size_t count, size_t dim,
                         float* to, size_t to_stride);

// to += factor · from.
extern void (*AddScaled)(const float* from, float factor, size_t count,
                         float* to);

// The largest of values that are not NaN, or -infinity.
extern float (*Max)(const float* values, size_t count);

// A value that at least `wanted` of `values` reach, and but for ties at most an
// eighth more. With fewer values, -infinity. None may be NaN.
extern float (*RoughCutoff)(const float* values, size_t count, size_t wanted);

}  // namespace carls::simd
