// Arithmetic on rows of floats. Like everything in this folder, it takes any
// length and alignment, and its rounding depends on the instruction set alone.
#ifndef CARLS_KERNELS_SIMD_VECTORS_H_
#define CARLS_KERNELS_SIMD_VECTORS_H_

#include <cmath>
#include <cstddef>

namespace carls::simd {

// out[r] = x · rows[r] for r < count. Equal rows get equal results wherever
// they stand. Prefetches ahead, among the first `known` >= count rows.
void Dots(const float* x, const float* const* rows, size_t count, size_t known,
          size_t dim, float* out);

// As Dots, and squares[r] = rows[r] · rows[r].
void DotsAndSquares(const float* x, const float* const* rows, size_t count,
                    size_t known, size_t dim, float* out, float* squares);

// The largest absolute value: finite only if every value is.
float MaxAbs(const float* values, size_t count);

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
  float square;
  Dots(row, &row, 1, 1, dim, &square);
  const float norm = std::sqrt(square);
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

// out = Σ weights[r] · rows[r].
void WeightedSum(const float* const* rows, const float* weights, size_t count,
                 size_t dim, float* out);

// to = factor · from. The two may be the same array.
void Scale(const float* from, float factor, size_t count, float* to);

// to += factor · from.
void AddScaled(const float* from, float factor, size_t count, float* to);

// The largest of values that are not NaN, or -infinity.
float Max(const float* values, size_t count);

// A value that at least `wanted` of `values` reach, and but for ties at most an
// eighth more. With fewer values, -infinity. None may be NaN.
float RoughCutoff(const float* values, size_t count, size_t wanted);

}  // namespace carls::simd

#endif  // CARLS_KERNELS_SIMD_VECTORS_H_
