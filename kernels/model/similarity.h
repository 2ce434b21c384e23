// A cosine or a temperature is a dot product of scaled rows. This scales them,
// and takes a gradient back through the scaling.
#pragma once

#include <numeric>

#include "kernels/base/memory.h"
#include "kernels/base/threads.h"
#include "kernels/simd/vectors.h"

namespace carls {

struct Similarity {
  // The temperature divides the inputs alone.
  Similarity OfRows() const { return {cosine, 1, bias}; }
  bool IsPlain() const { return !cosine && temperature == 1; }

  bool cosine = false;
  float temperature = 1;
  // Whether rows end in a bias, and inputs in a 1. Neither is scaled.
  bool bias = false;
};

// to = from / temperature, and over |from| for a cosine. They may be one array.
inline void ScaleRow(const float* from, size_t dim, Similarity similarity,
                     float* to) {
  if (dim -= similarity.bias; similarity.bias) to[dim] = from[dim];
  const double inverse =
      similarity.cosine
          ? simd::InverseNorm(from, dim, simd::Dot(from, from, dim))
          : 1;
  simd::WideScale(from, inverse / similarity.temperature, dim, to);
}

// Turns a gradient by the scaled `row` into that by `row` itself. Returns the
// row's share of the gradient by the temperature.
inline float UnscaleGradient(const float* row, size_t dim,
                             Similarity similarity, float* gradient) {
  dim -= similarity.bias;
  double along = simd::Dot(gradient, row, dim), inverse = 1;
  if (similarity.cosine) {
    // A move along the row changes no cosine.
    inverse = simd::InverseNorm(row, dim, simd::Dot(row, row, dim));
    if (simd::IsModerate(inverse)) {
      simd::AddScaled(row, -along * inverse * inverse, dim, gradient);
    } else {
      along = simd::WideDot(gradient, row, dim);
      for (size_t i = 0; i < dim; ++i)
        gradient[i] -= along * inverse * inverse * row[i];
    }
  }
  const double factor = inverse / similarity.temperature;
  if (factor != 1) simd::WideScale(gradient, factor, dim, gradient);
  return -along * factor / similarity.temperature;
}

// The same for all rows. One whose gradient is zero may hold anything.
inline float UnscaleGradients(absl::Span<const float> rows, size_t dim,
                              Similarity similarity,
                              absl::Span<float> gradients,
                              const Threads& threads) {
  std::vector<float> shares(gradients.size() / dim);
  threads.For(shares.size(), Grain(2 * dim), [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      float* gradient = &gradients[i * dim];
      if (simd::MaxAbs(gradient, dim) != 0)
        shares[i] = UnscaleGradient(&rows[i * dim], dim, similarity, gradient);
    }
  });
  return std::accumulate(shares.begin(), shares.end(), 0.0);
}

// Scaled copies of rows, or the rows themselves if there is nothing to do.
class ScaledRows {
 public:
  ScaledRows(absl::Span<const float> rows, size_t dim, Similarity similarity,
             const Threads& threads)
      : given(rows), dim(dim), similarity(similarity) {
    if (similarity.IsPlain()) return;
    copies_ = Buffer<float>(rows.size());
    threads.For(
        rows.size() / dim, Grain(2 * dim), [&](size_t begin, size_t end) {
          for (size_t i = begin; i < end; ++i)
            ScaleRow(&rows[i * dim], dim, similarity, &copies_[i * dim]);
        });
    rows_ = copies_.span();
  }

  // For inputs: the rows that they are to be scored with.
  ScaledRows Match(absl::Span<const float> rows, const Threads& threads) const {
    return {rows, dim, similarity.OfRows(), threads};
  }
  float Unscale(absl::Span<float> gradients, const Threads& threads) const {
    return UnscaleGradients(given, dim, similarity, gradients, threads);
  }

  absl::Span<const float> span() const { return rows_; }
  const float* operator[](size_t row) const { return rows_.data() + row * dim; }

  const absl::Span<const float> given;
  const size_t dim;
  const Similarity similarity;

 private:
  Buffer<float> copies_;
  absl::Span<const float> rows_ = given;
};

}  // namespace carls
