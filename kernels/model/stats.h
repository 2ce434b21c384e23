#ifndef CARLS_KERNELS_MODEL_STATS_H_
#define CARLS_KERNELS_MODEL_STATS_H_

#include <cstdint>

namespace carls {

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
};

}  // namespace carls

#endif  // CARLS_KERNELS_MODEL_STATS_H_
