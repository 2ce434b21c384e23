#include "kernels/io/files.h"

#include "gtest/gtest.h"
#include "tests/cpp/memory_file_system.h"
#include "tests/cpp/outcomes.h"

namespace carls::test {
namespace {

absl::Status WriteText(const std::string& path, const std::string& text) {
  return STATUS_OF(WriteAtomically(path, [&](ByteSink sink) { sink(text); }));
}

TEST(WriteAtomically, LeavesTheOldFileOrTheNewWhateverFailsOrCrashes) {
  MemoryFileSystem disk;
  for (int failing = 0, calls = 1; failing < calls; ++failing) {
    SCOPED_TRACE(failing);
    disk.Load({{"/a/", ""}, {"/a/t", "old"}});
    calls = 0;
    disk.before = [&](absl::string_view, const std::string&) {
      for (const DiskImage& image : disk.Crashes())
        EXPECT_THAT(image.at("/a/t"), testing::AnyOf("old", "newer"));
      return calls++ == failing ? absl::UnknownError("EIO") : absl::OkStatus();
    };
    const absl::Status status = WriteText("/a/t", "newer");
    EXPECT_EQ(disk.Image().size(), 2u);
    if (!status.ok()) {
      EXPECT_THAT(status,
                  FailsWith(Code::kUnknown, "Could not write /a/t.*EIO"));
      continue;
    }
    for (const DiskImage& image : disk.Crashes())
      EXPECT_EQ(image.at("/a/t"), "newer");
  }
}

TEST(WriteAtomically, KeepsAFilePrivate) {
  MemoryFileSystem disk;
  disk.Create("/t", 0600);
  Must(WriteText("/t", "new"));
  EXPECT_EQ(disk.Stat("/t").permissions, 0600);
}

TEST(CreateDirectories, OutlastACrash) {
  MemoryFileSystem disk;
  Must(WriteText("/a/b/t", "text"));
  LockDirectory("/c/d/");
  const DiskImage all = {{"/a/", ""},
                         {"/a/b/", ""},
                         {"/a/b/t", "text"},
                         {"/c/", ""},
                         {"/c/d/", ""}};
  EXPECT_THAT(disk.Crashes(), testing::ElementsAre(all));
  EXPECT_THAT(
      STATUS_OF(CreateDirectories("/a/b/t")),
      FailsWith(Code::kFailedPrecondition, "/a/b/t is not a directory"));
}

}  // namespace
}  // namespace carls::test
