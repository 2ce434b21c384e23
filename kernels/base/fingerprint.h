#pragma once

#include <cstdint>
#include <cstring>

#include "absl/numeric/bits.h"
#include "absl/strings/string_view.h"
#include "farmhash.h"

namespace carls {

// FarmHash's Fingerprint64, which is the same in every process and release:
// initial values depend on it. Most keys have 8 to 16 bytes, for which the call
// to the library would cost more than the arithmetic.
inline uint64_t Fingerprint(absl::string_view key) {
  const size_t size = key.size();
  if (size < 8 || size > 16) return util::Fingerprint64(key.data(), size);
  constexpr uint64_t kPrime = 0x9ae16a3b2f90404f;
  const uint64_t factor = kPrime + 2 * size;
  const auto stir = [&](uint64_t x) {
    x *= factor;
    return x ^ x >> 47;
  };
  uint64_t head, tail;
  std::memcpy(&head, key.data(), 8);
  std::memcpy(&tail, key.data() + size - 8, 8);
  head += kPrime;
  const uint64_t second = (absl::rotr(head, 25) + tail) * factor;
  const uint64_t first = absl::rotr(tail, 37) * factor + head;
  return stir(second ^ stir(first ^ second)) * factor;
}

}  // namespace carls
