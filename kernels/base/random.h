// Counter-based random numbers: a stream is a pure function of where it is
// used, so results do not depend on threads or on what ran before.
#pragma once

#include <cmath>
#include <cstdint>

namespace carls {

// SplitMix64 (Steele, Lea and Flood, 2014).
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  // An independent stream for each label. Leaves this one where it is.
  Random Fork(uint64_t label) const { return Random(Forked(state_, label)); }
  // Its seed. No two labels give the same.
  static uint64_t Forked(uint64_t seed, uint64_t label) {
    return Mix(Mix(seed + kIncrement) ^ label);
  }

  uint64_t Bits() { return Mix(state_ += kIncrement); }

  // Strictly between 0 and 1.
  double Uniform() {
    return (static_cast<int64_t>(Bits() >> 12) + 0.5) * 0x1p-52;
  }

  double Exponential() { return -std::log(Uniform()); }

 private:
  static constexpr uint64_t kIncrement = 0x9e3779b97f4a7c15;

  static uint64_t Mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  }

  uint64_t state_;
};

// What a table's seed is used for. Saved tables depend on these numbers.
enum class Stream : uint64_t {
  kInitialValues = 0,
  kTraining = 1,
  kInference = 2,
  kRounding = 3
};

inline Random RandomStream(uint64_t seed, Stream stream) {
  return Random(seed).Fork(static_cast<uint64_t>(stream));
}

}  // namespace carls
