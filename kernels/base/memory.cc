#include "kernels/base/memory.h"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>
#include <atomic>
#include <cstdint>
#include <cstring>

#include "absl/strings/str_format.h"
#include "kernels/base/failure.h"
#include "kernels/base/machine.h"
#include "kernels/base/threads.h"
#include "kernels/simd/prefetch.h"

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

namespace carls {
namespace {

// What growth leaves free, so that a full table can still be read and saved.
constexpr double kReserveBytes = 64 << 20;

// What may still be taken without asking the system, which is slow.
std::atomic<int64_t> allowance = 0;

void CheckRoom(double bytes, double reserve, absl::string_view purpose) {
  constexpr double kMostUnasked = 256 << 20;
  if (bytes < kMostUnasked && allowance.fetch_sub(bytes) >= bytes) return;
  const double available = AvailableBytes();
  // Half, since the rest of the process allocates too.
  allowance =
      std::clamp((available - bytes - kReserveBytes) / 2, 0.0, kMostUnasked);
  if (bytes + reserve <= available) return;
  Fail(Code::kResourceExhausted,
       absl::StrFormat("%s needs %.1f MB of memory, but %.1f MB are available.",
                       purpose, bytes / 1e6,
                       std::max(available - reserve, 0.0) / 1e6));
}

}  // namespace

void CheckMemory(double bytes, absl::string_view purpose) {
  constexpr double kNegligible = 64 << 10;
  if (bytes >= kNegligible) CheckRoom(bytes, 0, purpose);
}

void CheckGrowth(double bytes, absl::string_view purpose) {
  if (bytes != 0) CheckRoom(bytes, kReserveBytes, purpose);
}

void ReleaseFreedMemory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

// The library's aligned allocations bypass its caches, and take many times as
// long. The byte before the lines says where their allocation starts.
void* AllocateLines(size_t bytes) {
  using simd::kCacheLine;
  if (bytes > PTRDIFF_MAX) throw std::bad_alloc();
  auto* const start = static_cast<uint8_t*>(::operator new(bytes + kCacheLine));
  const size_t before =
      kCacheLine - reinterpret_cast<uintptr_t>(start) % kCacheLine;
  start[before - 1] = before;
  ASAN_POISON_MEMORY_REGION(start, before);
  ASAN_POISON_MEMORY_REGION(start + before + bytes, kCacheLine - before);
  return start + before;
}

void FreeLines(void* lines) {
  auto* const first = static_cast<uint8_t*>(lines);
  ASAN_UNPOISON_MEMORY_REGION(first - 1, 1);
  ::operator delete(first - first[-1]);
}

Pages::Pages(size_t bytes, size_t huge_from) {
  if (bytes < kLeastMapped) {
    data_ = {std::memset(AllocateLines(bytes), 0, bytes), Free{bytes}};
    return;
  }
  bytes = RoundUp(bytes, getpagesize());
  const bool huge = huge_from + kHugePage <= bytes;
  const size_t margin = huge ? kHugePage : 0;
  void* mapped = mmap(nullptr, bytes + margin, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  char* start = static_cast<char*>(mapped);
  if (huge) {
    const size_t before = -reinterpret_cast<uintptr_t>(start) % kHugePage;
    if (before > 0) munmap(start, before);
    start += before;
    munmap(start + bytes, margin - before);
#ifdef MADV_HUGEPAGE
    madvise(start + huge_from, bytes - huge_from, MADV_HUGEPAGE);
#endif
  }
  data_ = {start, Free{bytes}};
}

void Pages::ReleaseFrom(size_t offset) {
  offset = RoundUp(offset, getpagesize());
  if (size() >= kLeastMapped && offset < size())
    madvise(static_cast<char*>(data()) + offset, size() - offset,
            MADV_DONTNEED);
}

void Pages::Free::operator()(void* data) const {
  if (bytes < kLeastMapped) return FreeLines(data);
  munmap(data, bytes);
}

}  // namespace carls
