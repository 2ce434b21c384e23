#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>

#include "kernels/base/random.h"

namespace carls::sanitize {

// The choices of a round. They are the same with every standard library.
class Dice {
 public:
  explicit Dice(Random random) : random_(random) {}

  uint64_t Bits() { return random_.Bits(); }
  Dice Fork() { return Dice(Random(Bits())); }
  size_t Below(size_t end) { return end == 0 ? 0 : Bits() % end; }
  bool OneIn(size_t odds) { return Below(odds) == 0; }
  // From -1 to 1.
  float Signed() { return 2 * random_.Uniform() - 1; }

  template <class T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Below(choices.size())];
  }
  template <class Array>
  auto& Among(Array& choices) {
    return choices[Below(std::size(choices))];
  }

 private:
  Random random_;
};

}  // namespace carls::sanitize
