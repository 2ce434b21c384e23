#pragma once

#include "kernels/base/memory.h"
#include "kernels/base/threads.h"
#include "kernels/simd/matrix.h"

namespace carls {

// The right-hand side of simd::Multiply, made from `count` rows of `dim`
// floats.
class PackedMatrix {
 public:
  static PackedMatrix Of(const float* rows, size_t count, size_t dim,
                         const Threads& threads = {}) {
    PackedMatrix matrix(count, dim);
    threads.For(count, Grain(dim), [&](size_t begin, size_t end) {
      simd::PackRows(rows, begin, end, matrix.panels_);
    });
    return matrix;
  }

  static PackedMatrix TransposeOf(const float* rows, size_t count, size_t dim,
                                  const Threads& threads = {}) {
    PackedMatrix matrix(dim, count);
    threads.For(count, RoundUp(Grain(4 * dim), simd::PanelWidth()),
                [&](size_t begin, size_t end) {
                  simd::PackColumns(rows, begin, end, matrix.panels_);
                });
    return matrix;
  }

  simd::Panels panels() const { return panels_; }

 private:
  PackedMatrix(size_t depth, size_t columns)
      : panels_{nullptr, depth, columns}, storage_(panels_.floats()) {
    panels_.data = storage_.data();
  }

  simd::Panels panels_;
  Buffer<float> storage_;
};

}  // namespace carls
