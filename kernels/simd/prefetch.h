#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace carls::simd {

inline constexpr size_t kCacheLine = 64;

// Into the second-level cache, which can await more lines than the first.
inline void PrefetchLine(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  // Else GCC takes a function that only prefetches for one without effect, and
  // drops the calls to it.
  asm volatile("");
}
inline void PrefetchLine(const void* address) {
  PrefetchLine(reinterpret_cast<uintptr_t>(address));
}

// Stores go out in order, so each would else wait its turn to take its line
// from another core.
inline void PrefetchToWrite(const void* start, size_t offset = 0) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(start) + offset;
#ifdef __x86_64__
  // Compilers choose it only for some processors, though all take it.
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(reinterpret_cast<const void*>(address), 1);
#endif
}

// Asks for a row's cache lines. Of a long row only the start: the hardware
// follows on from there.
inline void PrefetchRow(const void* row, size_t bytes) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(row);
  const uintptr_t end = start + std::min(bytes, 16 * kCacheLine);
#pragma GCC unroll 1
  for (uintptr_t line = start & ~(kCacheLine - 1); line < end;
       line += kCacheLine) {
    PrefetchLine(line);
  }
}

// How many rows ahead to prefetch so as to keep the memory system busy.
inline size_t PrefetchDistance(size_t dim) {
  return std::clamp<size_t>(4096 / dim, 4, 32);
}

}  // namespace carls::simd
