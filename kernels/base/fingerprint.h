// FarmHash's Fingerprint64, by Geoff Pike. It is the same in every process and
// release: initial values and shards depend on it. It is written out here since
// conda-forge has no FarmHash, and since for most keys a call would cost more
// than the arithmetic.
#pragma once

#include <cstdint>
#include <cstring>

#include "absl/numeric/bits.h"
#include "absl/strings/string_view.h"

namespace carls {
namespace farm {

inline constexpr uint64_t kPrimes[] = {0xc3a5c85c97cb3127, 0xb492b66fbe98f273,
                                       0x9ae16a3b2f90404f};

template <class Word = uint64_t>
uint64_t WordAt(const char* bytes) {
  Word word;
  std::memcpy(&word, bytes, sizeof(word));
  return word;
}

inline uint64_t Fold(uint64_t x) { return x ^ x >> 47; }

inline uint64_t Join(uint64_t first, uint64_t second, uint64_t factor) {
  return Fold((second ^ Fold((first ^ second) * factor)) * factor) * factor;
}

uint64_t OfOtherLengths(absl::string_view key);

}  // namespace farm

inline uint64_t Fingerprint(absl::string_view key) {
  const size_t size = key.size();
  if (size < 8 || size > 16) return farm::OfOtherLengths(key);
  const uint64_t factor = farm::kPrimes[2] + 2 * size;
  const uint64_t head = farm::WordAt(key.data()) + farm::kPrimes[2];
  const uint64_t tail = farm::WordAt(key.data() + size - 8);
  return farm::Join(absl::rotr(tail, 37) * factor + head,
                    (absl::rotr(head, 25) + tail) * factor, factor);
}

}  // namespace carls
