#pragma once

#include <cstring>

#include "absl/crc/crc32c.h"
#include "absl/strings/string_view.h"

namespace carls {

#ifdef __x86_64__
// The instruction takes three cycles and one can start in each, so three parts
// of `part` bytes are summed side by side.
__attribute__((target("sse4.2"))) inline absl::crc32c_t ExtendByThreeParts(
    absl::crc32c_t sum, const char* bytes, size_t part) {
  uint64_t sums[] = {UINT32_MAX, UINT32_MAX, UINT32_MAX};
  for (size_t at = 0; at < part; at += sizeof(uint64_t)) {
    for (size_t i = 0; i < 3; ++i) {
      uint64_t word;
      std::memcpy(&word, bytes + i * part + at, sizeof(word));
      sums[i] = __builtin_ia32_crc32di(sums[i], word);
    }
  }
  for (uint32_t own : sums)
    sum = absl::ConcatCrc32c(sum, absl::crc32c_t(~own), part);
  return sum;
}
#endif

// absl::ExtendCrc32c, with the CPU's instruction for it. TensorFlow compiles
// Abseil without that, and its checksums would be a third of a load.
inline absl::crc32c_t ExtendCrc(absl::crc32c_t sum, absl::string_view bytes) {
#ifdef __x86_64__
  if (bytes.size() >= 1024 && __builtin_cpu_supports("sse4.2")) {
    const size_t part = bytes.size() / 3 & -sizeof(uint64_t);
    sum = ExtendByThreeParts(sum, bytes.data(), part);
    bytes.remove_prefix(3 * part);
  }
#endif
  return absl::ExtendCrc32c(sum, bytes);
}

}  // namespace carls
