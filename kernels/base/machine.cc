#include "kernels/base/available_memory.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_split.h"
#include "absl/types/span.h"

namespace carls {
namespace {

namespace fs = std::filesystem;

// Where a version of Linux's control groups keeps a group's memory.
struct Hierarchy {
  const char* controller;
  const char* root;
  const char* limit;
  // What memory.stat calls the memory that cannot be reclaimed.
  const char* used[2];
};
constexpr Hierarchy kHierarchies[] = {
    {"", "/sys/fs/cgroup", "memory.max", {"anon", "shmem"}},
    {"memory",
     "/sys/fs/cgroup/memory",
     "memory.limit_in_bytes",
     {"total_rss", "total_shmem"}}};

// The sum of the numbers that follow these words.
double SumOf(const fs::path& path, absl::Span<const char* const> labels) {
  std::ifstream file(path);
  double sum = 0, number;
  for (std::string word; file >> word;) {
    if (absl::c_linear_search(labels, word) && file >> number) sum += number;
  }
  return sum;
}

// Any group from the process's own up to the root may have a limit. Inside a
// container the root is its own group, and the others are not there.
double LeftInGroups(const Hierarchy& hierarchy, fs::path group) {
  double least = HUGE_VAL;
  for (;; group = group.parent_path()) {
    const fs::path folder = hierarchy.root / group;
    if (double limit;
        std::ifstream(folder / hierarchy.limit) >> limit && limit < 0x1p60)
      least = std::min(least,
                       limit - SumOf(folder / "memory.stat", hierarchy.used));
    if (group.empty()) return least;
  }
}

}  // namespace

double AvailableBytes() {
  double least = 1024 * SumOf("/proc/meminfo", {"MemAvailable:", "SwapFree:"});
  if (least == 0) least = 0x1p47;  // All that a process can address.
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields =
        absl::StrSplit(line, absl::MaxSplits(':', 2));
    for (const Hierarchy& hierarchy : kHierarchies) {
      if (fields.size() == 3 &&
          absl::c_linear_search(absl::StrSplit(fields[1], ','),
                                hierarchy.controller))
        least = std::min(
            least,
            LeftInGroups(hierarchy, fs::path(fields[2]).relative_path()));
    }
  }
  return std::max(least, 0.0);
}

}  // namespace carls
