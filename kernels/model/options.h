// What a table and its calls can be asked to do, as plain values.
#pragma once

#include <cmath>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "kernels/base/random.h"
#include "kernels/model/keys.h"
#include "kernels/simd/optimizers.h"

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

using simd::Optimizer;
using simd::ValueType;

class Disk;
struct Backing;

struct TableOptions {
  // The numbers in a row: its values and then, if it is `biased`, any bias. So
  // are rows stored, and so do losses and gradients have them.
  int64_t width(bool biased = true) const { return dim + (biased && bias); }
  // What a row's values and optimizer state take.
  size_t RowBytes() const {
    return width() * SizeOf(value_type) +
           optimizer.StateFloats(dim, bias) * sizeof(float);
  }

  std::string name;
  int64_t dim = 0;
  KeyType key_type = KeyType::kString;
  std::string padding_key;
  Initializer initializer;
  Optimizer optimizer;
  uint64_t seed = 0;
  int64_t min_count = 1;
  std::optional<int64_t> max_size;  // Of this shard.
  Shard shard;
  // The serialized proto that all this came from, which a save keeps.
  std::string config;
  ValueType value_type = ValueType::kFloat32;
  // The most that the counts of keys without rows take.
  int64_t sketch_bytes = kDefaultSketchBytes;
  // Whether a restore leaves the saved optimizer state unread, and unchecked.
  bool skips_saved_state = false;
  bool bias = false;
  // Where the rows go that memory does not hold, or null.
  std::shared_ptr<Disk> disk = nullptr;
  // Their file there. A store makes one, for all Rows that it reads.
  std::shared_ptr<Backing> backing = nullptr;
};

struct Objective {
  enum class Kind { kSoftmax, kSigmoid };

  Kind kind = Kind::kSoftmax;
  // The rest is for the sigmoid loss alone.
  bool correct = true;
  std::optional<float> offset;
  // Whether the positives share one label between them, as in CARLS.
  bool divide_labels = false;
};

// Whether negatives are drawn with replacement, and if so for whom.
enum class Redraws { kNone, kShared, kPerExample };

struct Sampler {
  enum class Distribution { kUniform, kLogUniform, kFrequency };

  Redraws redraws() const {
    return unique   ? Redraws::kNone
           : shared ? Redraws::kShared
                    : Redraws::kPerExample;
  }

  Distribution distribution = Distribution::kUniform;
  float power = 0;
  bool shared = false;
  bool unique = false;
};

// Each names the first bad value. Everything else takes checked options.
void Check(const Initializer& initializer);
void Check(const Optimizer& optimizer);
void Check(const TableOptions& options);
void Check(const Sampler& sampler);
void Check(const Objective& objective);
// Whether the type can hold `value`, which is finite.
void CheckHeld(absl::string_view what, double value, ValueType type);
void CheckFinite(absl::string_view name, float value);
void CheckPositive(absl::string_view name, float value);
void CheckShare(absl::string_view name, float value);
// Finite too. TensorFlow's threads take a denormal for zero.
inline bool IsPositive(float value) {
  return std::isnormal(value) && value > 0;
}

// What a key without a row reads as. No row holds a NaN, so that tells which
// keys had rows at the instant of the read.
enum class Unknown { kInitialValue, kMean, kNaN };

}  // namespace carls
