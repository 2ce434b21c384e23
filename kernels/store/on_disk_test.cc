#include <sys/resource.h>
#include <csignal>
#include <filesystem>
#include <fstream>

#include "kernels/rows/budget.h"
#include "tests/cpp/random_writes.h"

namespace carls::test {
namespace {

namespace fs = std::filesystem;

class OnDiskTest : public ::testing::Test {
 protected:
  ~OnDiskTest() override { fs::remove_all(directory_); }

  // Its caches have about `room` bytes, less what the keys take.
  TableOptions OnDisk(TableOptions options, int64_t room = 0) {
    constexpr int64_t kMaxMemory = 16 << 20;
    options.disk = std::make_shared<Disk>(directory_, kMaxMemory);
    options.disk->cached = kMaxMemory - room;
    return options;
  }
  fs::path OnlyFile() const { return *fs::directory_iterator(directory_); }

  const std::string directory_ =
      absl::StrCat(::testing::TempDir(), "/carls-on-disk-", getpid());
  const Strings keys_ = Numbered(2000);
  const Floats rows_ = Gaussian(2000 * 16, 0);
};

TEST_F(OnDiskTest, EveryWriteGivesTheBytesThatItDoesInMemory) {
  for (const TableOptions& options : VariedOptions()) {
    for (const int64_t room : {0, 40'000}) {
      TestStore expected(options), tested(OnDisk(options, room)),
          follower(OnDisk(options, room));
      RandomWrites in_memory(expected), on_disk(tested);
      follower.Restore(tested.Save());
      Strings series = {tested.Save({1})};
      ExpectOk(follower.TryRestoreSeries(series));
      for (int64_t mark = 2; mark < 200; ++mark) {
        in_memory.Write(in_memory.NextKind());
        on_disk.Write(on_disk.NextKind());
        ASSERT_EQ(tested.Save(), expected.Save()) << mark;
        const std::string next = tested.Save({mark, mark - 1});
        if (!ReadHeader(*SourceOf(next)).base) series.clear();
        series.push_back(next);
        ExpectOk(follower.TryRestoreSeries({series.back()}));
        ASSERT_EQ(follower.Save(), expected.Save()) << mark;
      }
      ExpectOk(follower.TryRestoreSeries(series));
      EXPECT_EQ(follower.Save(), expected.Save());
    }
  }
}

TEST_F(OnDiskTest, ASaveHoldsItsInstantWhileColdRowsChange) {
  TestStore store(OnDisk(StoreOptions(16)));
  store.Assign(keys_, rows_);
  const std::string before = store.Save();
  std::string during;
  store.Run(calls::Save{{}, [&](absl::string_view bytes) {
                          if (during.empty()) {
                            store.Step(keys_, rows_);
                            store.Remove(Numbered(700));
                          }
                          during += bytes;
                        }});
  EXPECT_EQ(during, before);
}

TEST_F(OnDiskTest, RewrittenRowsDoNotGrowTheFileWithoutBound) {
  TestStore store(OnDisk(StoreOptions(16)));
  store.Assign(keys_, rows_);
  const size_t whole = fs::file_size(OnlyFile());
  // Skewed, so that each segment keeps a few rows that are seldom rewritten.
  Random random(0);
  for (int step = 0; step < 1500; ++step) {
    Strings some(40);
    for (std::string& key : some)
      key = keys_[std::pow(random.Uniform(), 4) * keys_.size()];
    store.Count(some);
  }
  EXPECT_LT(fs::file_size(OnlyFile()), 3 * whole);
  EXPECT_EQ(store.Lookup(keys_), rows_);
}

TEST_F(OnDiskTest, AFullDiskRefusesWritesAndLosesNothing) {
  TestStore store(OnDisk(StoreOptions(16)));
  rlimit usual;
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small = {20'000, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  store.Assign(keys_, rows_);
  const std::string saved = store.Save();
  const absl::Status refusal = store.TryStep(GradientOf(keys_, rows_));
  const int64_t waiting = store.options.disk->cached;
  for (int i = 0; i < 5; ++i) EXPECT_FALSE(store.TryRestore(saved).ok());
  EXPECT_EQ(store.options.disk->cached, waiting);
  const Floats meanwhile = store.Lookup(keys_);
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);

  EXPECT_TRUE(Fails(refusal, refusal.code(), "Cannot write " + directory_));
  EXPECT_EQ(meanwhile, rows_);
  store.Step(keys_, rows_);
  EXPECT_EQ(store.Lookup(keys_), Floats(rows_.size()));
}

TEST_F(OnDiskTest, ASaveFailsRatherThanCopyAllRowsIntoMemory) {
  TestStore store(OnDisk(StoreOptions(4096)));
  store.Add(Numbered(5000));
  bool has_scaled = false;
  const auto sink = [&](absl::string_view) {
    if (!std::exchange(has_scaled, true)) store.Run(calls::ScaleCounts{0.5});
  };
  EXPECT_TRUE(Fails(store.Try(calls::Save{{}, sink}), Code::kResourceExhausted,
                    "beside so many writes"));
}

TEST_F(OnDiskTest, NoFlippedBitGivesAWrongRow) {
  TestStore store(OnDisk(StoreOptions(16)));
  store.Assign(keys_, rows_);
  const auto flip = [&](size_t bit) {
    std::fstream file(OnlyFile());
    const char byte = file.seekg(bit / 8).get() ^ 1 << bit % 8;
    file.seekp(bit / 8).put(byte);
  };
  // Through a whole record, with its checksum.
  for (size_t bit = 0; bit < 8 * 68; bit += 5) {
    flip(bit);
    EXPECT_TRUE(Fails(store.TryStep(GradientOf(keys_, rows_)), Code::kDataLoss,
                      "a row fails its checksum"));
    flip(bit);
  }
  EXPECT_EQ(store.Lookup(keys_), rows_);
}

TEST_F(OnDiskTest, AFileThatIsCutShortIsDataLossUntilARestore) {
  TestStore store(OnDisk(StoreOptions(16)));
  store.Assign(keys_, rows_);
  const std::string saved = store.Save();
  fs::resize_file(OnlyFile(), 8192);
  EXPECT_TRUE(Fails(store.TryStep(GradientOf(keys_, rows_)), Code::kDataLoss,
                    "it is cut short"));
  store.Restore(saved);
  EXPECT_EQ(store.Save(), saved);
}

TEST_F(OnDiskTest, TablesShareADirectoryAndLeaveNothingInIt) {
  {
    TestStore first(OnDisk(StoreOptions(16)));
    first.Assign(keys_, rows_);
    std::ofstream(directory_ + "/killed.carls-rows") << "left over";
    TestStore second(OnDisk(StoreOptions(16)));
    second.Step(keys_, rows_);
    EXPECT_EQ(first.Lookup(keys_), rows_);
    EXPECT_EQ(second.Lookup(keys_)[5], -rows_[5]);
    EXPECT_EQ(std::distance(fs::directory_iterator(directory_), {}), 2);
  }
  EXPECT_TRUE(fs::is_empty(directory_));
}

}  // namespace
}  // namespace carls::test
