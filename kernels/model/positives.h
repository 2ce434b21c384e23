#ifndef CARLS_KERNELS_MODEL_POSITIVES_H_
#define CARLS_KERNELS_MODEL_POSITIVES_H_

#include <cstdint>
#include <vector>

#include "kernels/model/keys.h"

namespace carls {

// The distinct positives of each example, without padding, numbered through the
// batch. Refers to the bytes of the lists that it was made from.
struct Positives {
  Positives(KeyLists lists, Key padding);

  size_t examples() const { return starts.size() - 1; }
  size_t count(size_t example) const {
    return starts[example + 1] - starts[example];
  }

  std::vector<Key> keys;
  // Example i has keys[starts[i]] up to keys[starts[i + 1]].
  std::vector<int32_t> starts;
  // For each of `keys`, its first place in the lists.
  std::vector<int32_t> sources;
  // The examples that have a positive.
  std::vector<int32_t> unmasked;
  // The largest count.
  size_t most = 0;
};

}  // namespace carls

#endif  // CARLS_KERNELS_MODEL_POSITIVES_H_
