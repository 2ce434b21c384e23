// The types in which rows are stored. All arithmetic is in float32.
#pragma once

#include <cfloat>
#include <cstddef>

namespace carls::simd {

// Saved tables hold these numbers.
enum class ValueType {
  kFloat32 = 0,
  kFloat16 = 1,
  kBfloat16 = 2,
  kLast = kBfloat16
};

inline size_t SizeOf(ValueType type) {
  return type == ValueType::kFloat32 ? 4 : 2;
}

inline const char* NameOf(ValueType type) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16"};
  return kNames[static_cast<int>(type)];
}

inline float LargestOf(ValueType type) {
  constexpr float kLargest[] = {FLT_MAX, 65504, 0x1.fep127f};
  return kLargest[static_cast<int>(type)];
}

// Whether a value of this magnitude is finite once it is rounded to the type.
inline bool Holds(ValueType type, double magnitude) {
  constexpr double kLeastOverflow[] = {0x1.ffffffp127, 65520, 0x1.ffp127};
  return magnitude < kLeastOverflow[static_cast<int>(type)];
}

// Rows of `dim` values of one type, wherever each lies.
struct StoredRows {
  ValueType type;
  size_t dim;
  const void* const* rows;
};

}  // namespace carls::simd
