#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"

namespace carls {

// What a row holds before it is trained.
struct Initializer {
  enum class Kind { kConstant, kUniform, kNormal };

  Kind kind = Kind::kConstant;
  // For kConstant: one value a column, or none for zeros.
  std::vector<float> values;
  float low = 0;
  float high = 0;
  float mean = 0;
  float stddev = 0;

  // A pure function of the seed and the key's fingerprint.
  void Fill(uint64_t seed, uint64_t fingerprint, absl::Span<float> row) const;
  void FillWithMean(absl::Span<float> row) const;

  // No initial value is larger in magnitude.
  double Bound() const;
};

}  // namespace carls
