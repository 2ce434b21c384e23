#pragma once

#include <optional>
#include <string>

#include "kernels/base/limits.h"
#include "kernels/base/memory.h"

namespace carls {

// What changes in a table beside its rows.
struct Progress {
  uint64_t seed;
  uint64_t training_draws;
  uint64_t inference_draws;
  int64_t step;
  float learning_rate;
  int64_t admissions = 0;
  int64_t evictions = 0;
  // Until it is set, the clock is the step.
  std::optional<int64_t> clock = std::nullopt;
  // Whether the last loss that trained it scored by the cosine.
  bool cosine = false;
  float temperature = 1;  // That loss's, if the table has biases.

  uint32_t Now() const { return clock.value_or(std::min(step, kMaxClock)); }
};

struct Stats {
  int64_t rows;
  int64_t step;
  uint64_t seed;
  int64_t bytes;
  float learning_rate;
  // The rows that training has created, and that max_size has removed.
  int64_t admissions;
  int64_t evictions;
  // All that search keeps, and SearchIndex::recall.
  int64_t index_bytes = 0;
  float search_recall = 1;
  int64_t clock = 0;
  // The uses of keys that a full server has given no row.
  int64_t turned_away = 0;
  // Why the table's server cannot keep it on disk, or empty.
  std::string disk_error = {};
};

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
