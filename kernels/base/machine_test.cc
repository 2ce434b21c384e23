#include "kernels/base/machine.h"

#include <cmath>
#include <filesystem>
#include <fstream>

#include "gtest/gtest.h"

namespace carls {
namespace {

class MachineTest : public testing::Test {
 protected:
  MachineTest() {
    EXPECT_NE(mkdtemp(root_.data()), nullptr);
    Write("proc/meminfo", "MemAvailable: 900 kB\nSwapFree: 100 kB\n");
  }
  ~MachineTest() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& name, const char* text) {
    const auto path = std::filesystem::path(root_) / name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }

  std::string root_ = testing::TempDir() + "machine-XXXXXX";
};

TEST_F(MachineTest, WithoutLimitsTheProcessHasTheWholeMachine) {
  Write("proc/self/cgroup", "4:memory:/\n1:cpu,cpuacct:/\n0::/\n");
  Write("sys/fs/cgroup/cpu.max", "max 100000\n");
  Write("sys/fs/cgroup/memory.max", "max\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(CoreQuota(root_), HUGE_VAL);
  EXPECT_EQ(AvailableBytes(root_), 1024000);
}

TEST_F(MachineTest, TheTightestGroupOfVersion2Counts) {
  Write("proc/self/cgroup", "0::/pod/task\n");
  Write("sys/fs/cgroup/pod/cpu.max", "150000 100000\n");
  Write("sys/fs/cgroup/pod/task/cpu.max", "400000 100000\n");
  Write("sys/fs/cgroup/pod/memory.max", "5000\n");
  Write("sys/fs/cgroup/pod/memory.stat", "anon 1000\nfile 3000\nshmem 500\n");
  Write("sys/fs/cgroup/pod/task/memory.max", "4000\n");
  EXPECT_EQ(CoreQuota(root_), 1.5);
  EXPECT_EQ(AvailableBytes(root_), 3500);
}

TEST_F(MachineTest,
       AContainerOfVersion1KnowsTheMemoryOfAParentThatItCannotSee) {
  Write("proc/self/cgroup", "4:memory:/pod/task\n1:cpu,cpuacct:/pod/task\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "50000\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  Write("sys/fs/cgroup/memory/memory.stat",
        "hierarchical_memory_limit 5000\ntotal_rss 1000\n");
  EXPECT_EQ(CoreQuota(root_), 2);
  EXPECT_EQ(AvailableBytes(root_), 4000);
}

}  // namespace
}  // namespace carls
