#include "kernels/platform/file_system.h"

#include <cstdlib>
#include <filesystem>

#include "gtest/gtest.h"
#include "tests/cpp/memory_file_system.h"
#include "tests/cpp/outcomes.h"

namespace carls::test {
namespace {

TEST(LocalPath, IsAPlainPathOrWhatFollowsTheHostOfAFileUrl) {
  for (const char* plain : {"", "a/b", "/a://b", "://a", "1a://b", "a-b://c"})
    EXPECT_EQ(LocalPath(plain), plain);
  EXPECT_EQ(LocalPath("file:///a/b"), "/a/b");
  EXPECT_EQ(LocalPath("file://host/a"), "/a");
  EXPECT_EQ(LocalPath("file://host"), "");
  EXPECT_EQ(LocalPath("ram://a"), std::nullopt);
}

TEST(FileSystemOf, RefusesASchemeThatNobodyServesByItsName) {
  const std::string path = "s3://bucket/t";
  FileSystem& files = FileSystemOf(path);
  for (const absl::Status& status :
       {STATUS_OF(files.Open(path)), STATUS_OF(files.Create(path, {})),
        STATUS_OF(files.Stat(path)), STATUS_OF(files.List(path)),
        STATUS_OF(files.CreateDirectory(path)), STATUS_OF(files.Remove(path))})
    EXPECT_THAT(status,
                FailsWith(Code::kUnimplemented, path + ".*the scheme 's3'"));
}

// The one in memory must do as POSIX does, or its tests would show nothing.
class BothFileSystems : public testing::TestWithParam<bool> {
 protected:
  BothFileSystems() {
    EXPECT_NE(mkdtemp(root_.data()), nullptr);
    if (GetParam()) memory_.emplace().Load({{"/tmp/", ""}, {root_ + "/", ""}});
  }
  ~BothFileSystems() override { std::filesystem::remove_all(root_); }

  FileSystem& files() { return FileSystemOf(root_); }
  void Write(const std::string& path, const std::vector<std::string>& pieces) {
    const auto file = files().Create(path, 0600);
    for (const std::string& piece : pieces) file->Append(piece);
    file->Flush();
    file->Sync();
    file->Close();
  }
  static std::string Read(const ByteSource& file) {
    std::string bytes(file.size(), 0);
    file.Read(0, absl::MakeSpan(bytes));
    return bytes;
  }

  std::string root_ = "/tmp/carls-XXXXXX";
  std::optional<MemoryFileSystem> memory_;
};
INSTANTIATE_TEST_SUITE_P(InMemory, BothFileSystems, testing::Bool());

TEST_P(BothFileSystems, SmallAndLargePiecesArriveInOrder) {
  std::vector<std::string> pieces;
  std::string all;
  for (size_t size : {1, 70'000, 0, 60'000, 60'000, 60'000, 3})
    all += pieces.emplace_back(size, 'a' + pieces.size());
  Write(root_ + "/a", pieces);
  EXPECT_EQ(Read(*files().Open("file://" + root_ + "/a")), all);
  const FileInfo info = files().Stat(root_ + "/a");
  EXPECT_TRUE(info.is_file && !info.is_directory);
  EXPECT_EQ(info.size, all.size());
  EXPECT_EQ(info.permissions, 0600);
}

TEST_P(BothFileSystems, AnOpenFileOutlastsItsName) {
  Write(root_ + "/a", {"old"});
  Write(root_ + "/b", {"newer"});
  const auto old = files().Open(root_ + "/a");
  files().Rename(root_ + "/b", root_ + "/a");
  files().Truncate(root_ + "/a", 3);
  EXPECT_EQ(Read(*old), "old");
  EXPECT_EQ(Read(*files().Open(root_ + "/a")), "new");
  EXPECT_THAT(files().List(root_), testing::ElementsAre("a"));
  char beyond[4];
  EXPECT_THAT(STATUS_OF(old->Read(0, beyond)),
              FailsWith(Code::kDataLoss, "cut short"));
}

TEST_P(BothFileSystems, WhatIsMissingIsNotFoundByItsPath) {
  const std::string path = root_ + "/missing/a";
  for (const absl::Status& status :
       {STATUS_OF(files().Open(path)), STATUS_OF(files().Create(path, {})),
        STATUS_OF(files().Stat(path)), STATUS_OF(files().List(path)),
        STATUS_OF(files().CreateDirectory(path)),
        STATUS_OF(files().Remove(path)), STATUS_OF(files().Sync(path)),
        STATUS_OF(files().Rename(path, root_ + "/b")),
        STATUS_OF(files().Truncate(path, 0))})
    EXPECT_THAT(status, FailsWith(Code::kNotFound, root_ + "/missing"));
}

TEST_P(BothFileSystems, ALockHasOneOwnerAtATime) {
  auto first = files().Lock(root_ + "/LOCK");
  EXPECT_NE(first, nullptr);
  EXPECT_EQ(files().Lock(root_ + "/LOCK"), nullptr);
  first.reset();
  EXPECT_NE(files().Lock(root_ + "/LOCK"), nullptr);
}

}  // namespace
}  // namespace carls::test
