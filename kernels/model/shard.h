#pragma once

#include "kernels/base/random.h"

namespace carls {

// Which part of a table a store holds.
struct Shard {
  // The same in every process and release. It is mixed again so that a shard's
  // keys still spread over its index and its sketch.
  static int64_t Of(uint64_t fingerprint, int64_t count) {
    return Random(fingerprint).Bits() % count;
  }

  bool Holds(uint64_t fingerprint) const {
    return count == 1 || Of(fingerprint, count) == index;
  }
  int64_t ShareOf(int64_t total) const {
    return total / count + (index < total % count);
  }

  int64_t index = 0;
  int64_t count = 1;
};

}  // namespace carls
