// A cosine or a temperature is a dot product of scaled rows. This scales them,
// and takes a gradient back through the scaling.
#pragma once

#include "kernels/base/memory.h"
#include "kernels/base/threads.h"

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
void ScaleRow(const float* from, size_t dim, Similarity similarity, float* to);

// Turns a gradient by the scaled `row` into that by `row` itself. Returns the
// row's share of the gradient by the temperature.
float UnscaleGradient(const float* row, size_t dim, Similarity similarity,
                      float* gradient);

// The same for all rows. One whose gradient is zero may hold anything.
float UnscaleGradients(absl::Span<const float> rows, size_t dim,
                       Similarity similarity, absl::Span<float> gradients,
                       const Threads& threads);

// Scaled copies of rows, or the rows themselves if there is nothing to do.
class ScaledRows {
 public:
  ScaledRows(absl::Span<const float> rows, size_t dim, Similarity similarity,
             const Threads& threads);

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
