#include "kernels/model/similarity.h"

#include <numeric>

#include "kernels/simd/vectors.h"

namespace carls {

void ScaleRow(const float* from, size_t dim, Similarity similarity, float* to) {
  if (dim -= similarity.bias; similarity.bias) to[dim] = from[dim];
  const double inverse =
      similarity.cosine
          ? simd::InverseNorm(from, dim, simd::Dot(from, from, dim))
          : 1;
  simd::WideScale(from, inverse / similarity.temperature, dim, to);
}

float UnscaleGradient(const float* row, size_t dim, Similarity similarity,
                      float* gradient) {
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

float UnscaleGradients(absl::Span<const float> rows, size_t dim,
                       Similarity similarity, absl::Span<float> gradients,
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

ScaledRows::ScaledRows(absl::Span<const float> rows, size_t dim,
                       Similarity similarity, const Threads& threads)
    : given(rows), dim(dim), similarity(similarity) {
  if (similarity.IsPlain()) return;
  copies_ = Buffer<float>(rows.size());
  threads.For(rows.size() / dim, Grain(2 * dim), [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i)
      ScaleRow(&rows[i * dim], dim, similarity, &copies_[i * dim]);
  });
  rows_ = copies_.span();
}

}  // namespace carls
