#include "kernels/base/fingerprint.h"

#include <utility>

namespace carls::farm {
namespace {

using absl::rotr;

struct Pair {
  uint64_t low = 0;
  uint64_t high = 0;
};

// What a key of 17 to 64 bytes makes of four words.
Pair Quartet(uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t salt) {
  return {rotr(a + b, 43) + rotr(c, 30) + d, a + rotr(b + salt, 18) + c};
}

// What a longer key makes of 32 bytes.
Pair Absorb(const char* bytes, uint64_t low, uint64_t high) {
  const uint64_t first = low + WordAt(bytes), last = WordAt(bytes + 24);
  const uint64_t sum = first + WordAt(bytes + 8) + WordAt(bytes + 16);
  return {sum + last, rotr(high + first + last, 21) + rotr(sum, 44) + first};
}

uint64_t OfBlocks(const char* begin, const char* end) {
  constexpr uint64_t kSeed = 81;
  uint64_t x = kSeed * kPrimes[2] + WordAt(begin), y = kSeed * kPrimes[1] + 113;
  uint64_t z = Fold(y * kPrimes[2] + 113) * kPrimes[2];
  Pair front, back;
  const auto take = [&](const char* block, uint64_t factor, uint64_t weight) {
    x = rotr(x + y + front.low + WordAt(block + 8), 37) * factor ^
        back.high * weight;
    y = rotr(y + front.high + WordAt(block + 48), 42) * factor +
        front.low * weight + WordAt(block + 40);
    z = rotr(z + back.low, 33) * factor;
    front = Absorb(block, front.high * factor, x + back.low);
    back = Absorb(block + 32, z + back.high, y + WordAt(block + 16));
    std::swap(x, z);
  };
  for (; end - begin > 64; begin += 64) take(begin, kPrimes[1], 1);
  // The last 64 bytes may overlap the block before.
  const uint64_t factor = kPrimes[1] + 2 * (z & 0xff);
  back.low += end - begin - 1;
  front.low += back.low;
  back.low += front.low;
  take(end - 64, factor, 9);
  return Join(Join(front.low, back.low, factor) + Fold(y) * kPrimes[0] + z,
              Join(front.high, back.high, factor) + x, factor);
}

}  // namespace

uint64_t OfOtherLengths(absl::string_view key) {
  const size_t size = key.size();
  const char *const begin = key.data(), *const end = begin + size;
  const uint64_t factor = kPrimes[2] + 2 * size;
  if (size == 0) return kPrimes[2];
  if (size < 4) {
    const auto byte = [&](size_t at) { return WordAt<uint8_t>(begin + at); };
    return Fold((byte(0) + 256 * byte(size / 2)) * kPrimes[2] ^
                (size + 4 * byte(size - 1)) * kPrimes[0]) *
           kPrimes[2];
  }
  if (size < 8)
    return Join(size + 8 * WordAt<uint32_t>(begin), WordAt<uint32_t>(end - 4),
                factor);
  if (size > 64) return OfBlocks(begin, end);
  const uint64_t head = WordAt(begin) * kPrimes[size > 32 ? 2 : 1];
  const Pair outer = Quartet(head, WordAt(begin + 8), WordAt(end - 8) * factor,
                             WordAt(end - 16) * kPrimes[2], kPrimes[2]);
  const uint64_t of_outer = Join(outer.low, outer.high, factor);
  if (size <= 32) return of_outer;
  const Pair inner = Quartet(WordAt(begin + 16) * factor, WordAt(begin + 24),
                             (outer.low + WordAt(end - 32)) * factor,
                             (of_outer + WordAt(end - 24)) * factor, head);
  return Join(inner.low, inner.high, factor);
}

}  // namespace carls::farm
