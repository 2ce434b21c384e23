#pragma once

#include "kernels/base/memory.h"

namespace carls {

// Enough of a step for histograms: rows spread evenly over the table before it,
// and over those that it touched.
struct StepReport {
  static size_t RowsOf(size_t rows, size_t dim) {
    return std::min(rows, (1 << 16) / dim);
  }

  Buffer<float> values;
  // As the optimizer got them, scaled and clipped.
  Buffer<float> gradients;
  Buffer<float> updates;
};

}  // namespace carls
