#include "kernels/table/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

#include "absl/strings/str_format.h"
#include "kernels/table/threads.h"

namespace carls {
namespace {

// The number after the word `label` in a file, or its first word.
std::optional<double> ReadNumber(const char* path, absl::string_view label) {
  std::ifstream file(path);
  std::string word;
  while (word != label && file >> word) {
  }
  double number;
  return file >> number ? std::optional(number) : std::nullopt;
}

double AvailableBytes() {
  constexpr double kUnknown = std::numeric_limits<double>::infinity();
  const double system =
      ReadNumber("/proc/meminfo", "MemAvailable:").value_or(kUnknown) +
      ReadNumber("/proc/meminfo", "SwapFree:").value_or(0);
  // A container's limit is not shown there.
  const double container =
      ReadNumber("/sys/fs/cgroup/memory.max", "").value_or(kUnknown) -
      ReadNumber("/sys/fs/cgroup/memory.stat", "anon").value_or(0);
  return std::min({system * 1024, container, 0x1p47});
}

}  // namespace

absl::Status CheckMemory(double bytes, absl::string_view purpose) {
  constexpr double kWorthAsking = 128 << 20;
  if (bytes < kWorthAsking) return absl::OkStatus();
  const double available = AvailableBytes();
  if (bytes <= available) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("%s needs %.1f GB of memory, but %.1f GB are available.",
                      purpose, bytes / 1e9, available / 1e9));
}

Pages::Pages(size_t bytes, size_t huge_from) {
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
  data_ = {start, Unmap{bytes}};
}

void Pages::Unmap::operator()(void* data) const { munmap(data, bytes); }

}  // namespace carls
