// The limits that users are promised. Python reads them from here.
#pragma once

#include <algorithm>
#include <cstdint>

#include "absl/strings/string_view.h"
#include "kernels/base/failure.h"

namespace carls {

inline constexpr int64_t kMaxDim = 16384;
inline constexpr int64_t kMaxKeyBytes = 65536;
// For num_samples and k.
inline constexpr int64_t kMaxCount = 1 << 20;
inline constexpr int64_t kMaxRows = 1 << 30;
inline constexpr int64_t kMaxShards = 4096;
// Keys in one argument, and slots in one batch. Lets their numbers be 32 bits.
inline constexpr int64_t kMaxBatch = 1 << 30;
// No count is assigned or loaded above this, which leaves room to count on.
inline constexpr int64_t kLargestCount = int64_t{1} << 62;
inline constexpr int64_t kMaxClock = (int64_t{1} << 32) - 1;
// What a counter of the sketch holds.
inline constexpr int64_t kMaxMinCount = 65535;
// The sketch's size is a power of two.
inline constexpr int64_t kLeastSketchBytes = 1 << 10;
inline constexpr int64_t kDefaultSketchBytes = 32 << 20;
inline constexpr int64_t kMostSketchBytes = int64_t{4} << 30;
inline bool IsSketchSize(int64_t bytes) {
  return bytes >= kLeastSketchBytes && bytes <= kMostSketchBytes &&
         (bytes & (bytes - 1)) == 0;
}
// Keeps every sampling weight, and their sum, well inside a double.
inline constexpr float kMaxPower = 4;

// A count that began near kLargestCount may have passed it.
inline int64_t SavedCount(int64_t count) {
  return std::min(count, kLargestCount);
}

// Rounds down, so that counts do fade, but not for the factor's own rounding.
inline int64_t ScaledCount(int64_t count, double factor) {
  if (factor == 1) return count;
  return std::min<double>(count * factor * (1 + 0x1p-51), kLargestCount);
}

inline void CheckRange(absl::string_view name, int64_t value, int64_t low,
                       int64_t high) {
  if (value >= low && value <= high) return;
  Refuse(name, " is ", value, ", but must be between ", low, " and ", high,
         ".");
}

}  // namespace carls
