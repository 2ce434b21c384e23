#include "kernels/base/machine.h"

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

// The sum of the numbers that follow these words.
double SumOf(const fs::path& path, absl::Span<const char* const> labels) {
  std::ifstream file(path);
  double sum = 0, number;
  for (std::string word; file >> word;) {
    if (absl::c_linear_search(labels, word) && file >> number) sum += number;
  }
  return sum;
}

// Infinity for "max", for -1 and for no file.
double LimitIn(const fs::path& path) {
  double limit;
  return std::ifstream(path) >> limit && limit >= 0 ? limit : HUGE_VAL;
}

// The least of what the process's own group and those above it leave. Version 2
// of control groups has no name for its `controller`. Inside a container the
// top is its own group, and the others are not there.
double LeastInGroups(const fs::path& root, const std::string& controller,
                     double (*left_in)(const fs::path&)) {
  double least = HUGE_VAL;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields =
        absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3 ||
        !absl::c_linear_search(absl::StrSplit(fields[1], ','), controller))
      continue;
    for (fs::path group = fs::path(fields[2]).relative_path();;
         group = group.parent_path()) {
      least =
          std::min(least, left_in(root / "sys/fs/cgroup" / controller / group));
      if (group.empty()) break;
    }
  }
  return least;
}

// These two count only the memory that cannot be reclaimed.
double BytesLeftInVersion1(const fs::path& group) {
  const fs::path stat = group / "memory.stat";
  double limit = LimitIn(group / "memory.limit_in_bytes");
  // That of a parent which a container cannot see.
  if (const double above = SumOf(stat, {"hierarchical_memory_limit"});
      above > 0)
    limit = std::min(limit, above);
  return limit - SumOf(stat, {"total_rss", "total_shmem"});
}

double BytesLeftInVersion2(const fs::path& group) {
  const double limit = LimitIn(group / "memory.max");
  if (std::isinf(limit)) return limit;
  return limit - SumOf(group / "memory.stat", {"anon", "shmem"});
}

double CoresInVersion1(const fs::path& group) {
  const double quota = LimitIn(group / "cpu.cfs_quota_us");
  double period;
  return std::ifstream(group / "cpu.cfs_period_us") >> period ? quota / period
                                                              : HUGE_VAL;
}

double CoresInVersion2(const fs::path& group) {
  double quota, period;
  return std::ifstream(group / "cpu.max") >> quota >> period ? quota / period
                                                             : HUGE_VAL;
}

}  // namespace

double AvailableBytes(const std::string& root) {
  double free = 1024 * SumOf(fs::path(root) / "proc/meminfo",
                             {"MemAvailable:", "SwapFree:"});
  if (free == 0) free = 0x1p47;  // All that a process can address.
  return std::max(
      0.0, std::min({free, LeastInGroups(root, "memory", BytesLeftInVersion1),
                     LeastInGroups(root, "", BytesLeftInVersion2)}));
}

double CoreQuota(const std::string& root) {
  return std::min(LeastInGroups(root, "cpu", CoresInVersion1),
                  LeastInGroups(root, "", CoresInVersion2));
}

}  // namespace carls
