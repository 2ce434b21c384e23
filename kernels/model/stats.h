#ifndef CARLS_KERNELS_MODEL_STATS_H_
#define CARLS_KERNELS_MODEL_STATS_H_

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
};

}  // namespace carls

#endif  // CARLS_KERNELS_MODEL_STATS_H_
