#include "kernels/model/similarity.h"

#include "kernels/simd/vectors.h"

namespace carls {
namespace {

float Dot(const float* a, const float* b, size_t dim) {
  float product;
  simd::Dots(a, &b, 1, 1, dim, &product);
  return product;
}

void Multiply(const float* from, double factor, size_t dim, float* to) {
  if (simd::IsModerate(factor)) return simd::Scale(from, factor, dim, to);
  std::transform(from, from + dim, to, [&](float x) { return x * factor; });
}

}  // namespace

void ScaleRow(const float* from, size_t dim, Similarity similarity, float* to) {
  if (dim -= similarity.bias; similarity.bias) to[dim] = from[dim];
  const double inverse =
      similarity.cosine ? simd::InverseNorm(from, dim, Dot(from, from, dim))
                        : 1;
  Multiply(from, inverse / similarity.temperature, dim, to);
}

void UnscaleGradient(const float* row, size_t dim, Similarity similarity,
                     float* gradient) {
  if (similarity.IsPlain()) return;
  dim -= similarity.bias;
  double inverse = 1;
  if (similarity.cosine) {
    // A move along the row changes no cosine.
    float along, square;
    simd::DotsAndSquares(gradient, &row, 1, 1, dim, &along, &square);
    inverse = simd::InverseNorm(row, dim, square);
    if (simd::IsModerate(inverse)) {
      simd::AddScaled(row, -along * inverse * inverse, dim, gradient);
    } else {
      const double factor =
          simd::WideDot(gradient, row, dim) * inverse * inverse;
      for (size_t i = 0; i < dim; ++i) gradient[i] -= factor * row[i];
    }
  }
  Multiply(gradient, inverse / similarity.temperature, dim, gradient);
}

void UnscaleGradients(absl::Span<const float> rows, size_t dim,
                      Similarity similarity, absl::Span<float> gradients,
                      const Threads& threads) {
  if (similarity.IsPlain()) return;
  threads.For(
      gradients.size() / dim, Grain(2 * dim), [&](size_t begin, size_t end) {
        for (size_t i = begin; i < end; ++i)
          UnscaleGradient(&rows[i * dim], dim, similarity, &gradients[i * dim]);
      });
}

ScaledRows::ScaledRows(absl::Span<const float> rows, size_t dim,
                       Similarity similarity, const Threads& threads)
    : dim_(dim), rows_(rows) {
  if (similarity.IsPlain()) return;
  copies_ = Buffer<float>(rows.size());
  threads.For(rows.size() / dim, Grain(2 * dim), [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i)
      ScaleRow(&rows[i * dim], dim, similarity, &copies_[i * dim]);
  });
  rows_ = copies_.span();
}

float UnscaleInputGradient(const float* input, const float* scaled, size_t dim,
                           Similarity similarity, float* gradient) {
  const float to_temperature =
      -Dot(scaled, gradient, dim - similarity.bias) / similarity.temperature;
  UnscaleGradient(input, dim, similarity, gradient);
  return to_temperature;
}

}  // namespace carls
