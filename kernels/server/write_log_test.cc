#include "kernels/server/write_log.h"

#include "tests/cpp/server_fixture.h"

namespace carls::test {
namespace {

class WriteLogTest : public ServerFixture {
 protected:
  std::string LogPath() { return FilesEndingIn(".log").at(0); }

  // Has two tables take turns. Returns the log's size after each.
  std::vector<size_t> TakeTurns(int turns) {
    Start();
    RemoteCounter tables[] = {RemoteCounter("a"), RemoteCounter("b")};
    std::vector<size_t> sizes;
    for (int turn = 0; turn < turns; ++turn) {
      Must(tables[turn % 2].AddOne());
      sizes.push_back(disk_.Image()[LogPath()].size());
    }
    return sizes;
  }
  static int TurnsTaken() {
    const int a = RemoteCounter("a").Value(), b = RemoteCounter("b").Value();
    EXPECT_EQ(a, (a + b + 1) / 2) << "The tables are not at one instant.";
    return a + b;
  }

  void FailAll(absl::string_view failing, const absl::Status& error) {
    disk_.before = [=](absl::string_view call, const std::string&) {
      return call == failing ? error : absl::OkStatus();
    };
  }
};

TEST_F(WriteLogTest, ATornEndIsDroppedAndAllTablesAreAtOneInstant) {
  const std::vector<size_t> sizes = TakeTurns(6);
  const std::string path = LogPath();
  DiskImage image = disk_.Image();
  const std::string whole = image[path];
  Kill();
  std::string noise;
  while (noise.size() < 100) noise += "CARLS write\n";
  for (const std::string& tail : {std::string(), std::string(5000, 0), noise}) {
    for (size_t end = sizes[1]; end <= whole.size(); ++end) {
      image[path] = whole.substr(0, end) + tail;
      int turns = 0;  // The tail may happen to complete a record.
      for (size_t size : sizes)
        turns += absl::StartsWith(image[path], whole.substr(0, size));
      disk_.Load(image);
      {
        Loaded loaded;
        ASSERT_EQ(loaded.status, absl::OkStatus()) << end;
        ASSERT_EQ(loaded.Value("a", "a"), (turns + 1) / 2) << end;
        ASSERT_EQ(loaded.Value("b", "a"), turns / 2) << end;
      }
      if ((whole.size() - end) % 97 > 1) continue;
      // The log goes on from there.
      StartFrom(image);
      Must(RemoteCounter(turns % 2 ? "b" : "a").AddOne());
      StartFrom(disk_.Image());
      ASSERT_EQ(TurnsTaken(), turns + 1) << end;
      Kill();
    }
  }
}

TEST_F(WriteLogTest, DamageBeforeTheEndIsRefusedByNameAndStays) {
  const std::vector<size_t> sizes = TakeTurns(6);
  const std::string path = LogPath();
  const DiskImage whole = disk_.Image();
  const auto refusal =
      FailsWith(Code::kDataLoss, path + " is damaged in the entry at byte");
  Kill();
  for (size_t place = 0; place < sizes[4]; ++place) {
    DiskImage damaged = whole;
    damaged[path][place] ^= 0x40;
    disk_.Load(damaged);
    ASSERT_THAT(Loaded().status, refusal) << place;
    ASSERT_EQ(disk_.Image(), damaged);
  }
}

TEST_F(WriteLogTest, APageOfZerosIsATornEndUnlessItHadBeenSynced) {
  for (const double sync_every : {0, 1000}) {
    Kill();
    disk_.Load({});
    options_.sync_every_seconds = sync_every;
    const std::vector<size_t> sizes = TakeTurns(60);
    ASSERT_GT(sizes.back(), 16'000u);
    const std::string path = LogPath();
    const DiskImage whole = disk_.Image();
    const auto first_torn = std::upper_bound(sizes.begin(), sizes.end(), 4096);
    // The disk may also have a page as it was before its last entries.
    for (const size_t begin : {size_t{4096}, *first_torn}) {
      DiskImage image = whole;
      std::fill(&image[path][begin], &image[path][8192], 0);
      if (sync_every == 0) {
        EXPECT_THAT(TryStartFrom(image),
                    FailsWith(Code::kDataLoss, "is damaged in the entry"));
        continue;
      }
      StartFrom(image);
      EXPECT_EQ(TurnsTaken(), first_torn - sizes.begin() + (begin > 4096));
    }
  }
}

TEST_F(WriteLogTest, AMissingFileOfTheLogIsNoticed) {
  TakeTurns(1);
  for (int life = 0; life < 2; ++life) {
    StartFrom(disk_.Image());
    Must(RemoteCounter("a").AddOne());
  }
  DiskImage image = disk_.Image();
  image.erase(FilesEndingIn(".log").at(1));
  EXPECT_THAT(TryStartFrom(image),
              FailsWith(Code::kDataLoss, "The log lacks the entries from 4"));
}

TEST_F(WriteLogTest, ACrashLosesNoMoreThanThePeriodOfSyncs) {
  options_.sync_every_seconds = 5;
  TakeTurns(2);
  EXPECT_EQ(server_->last_synced(), std::nullopt);
  EXPECT_GT(disk_.Crashes().size(), 1u);
  clock_.Advance(absl::Seconds(5));
  EXPECT_EQ(server_->last_synced(), clock_.Now() - absl::Seconds(2.5));
  EXPECT_THAT(disk_.Crashes(), testing::ElementsAre(disk_.Image()));
  EXPECT_EQ(disk_.Stat(LogPath()).permissions, 0600);
}

TEST_F(WriteLogTest, AClientWhoseWritesWereLostIsToldOnce) {
  Start();
  RemoteCounter lucky, unlucky;
  Must(lucky.AddOne());
  const DiskImage synced = disk_.Image();
  Must(unlucky.AddOne());
  StartFrom(synced);
  EXPECT_EQ(lucky.Value(), 1);
  EXPECT_THAT(unlucky.TryRead(),
              FailsWith(Code::kDataLoss, "has lost this client's last writes"));
  Must(unlucky.AddOne());
  EXPECT_EQ(unlucky.Value(), 2);
}

TEST_F(WriteLogTest, AFailingDiskRefusesWritesAndShowsUntilItWorksAgain) {
  Start();
  RemoteCounter table;
  // No client may take it for an outage, and retry.
  for (const auto& [cause, code] :
       {std::pair(Code::kResourceExhausted, Code::kResourceExhausted),
        std::pair(Code::kOutOfRange, Code::kResourceExhausted),
        std::pair(Code::kUnavailable, Code::kInternal)}) {
    const float before = table.Value();
    FailAll("write", absl::Status(cause, "the cause"));
    EXPECT_THAT(table.AddOne(),
                FailsWith(code, "\\.log.*has changed the table"));
    clock_.Advance(absl::Seconds(10));
    EXPECT_THAT(table.AddOne(), FailsWith(code, "takes no writes"));
    EXPECT_EQ(table.Value(), before + 1);
    EXPECT_FALSE(network_.is_healthy);
    EXPECT_THAT(table.Describe().disk_error, testing::HasSubstr("the cause"));

    disk_.before = nullptr;
    clock_.Advance(absl::Seconds(2));
    EXPECT_TRUE(network_.is_healthy);
    EXPECT_EQ(table.Describe().disk_error, "");
    Must(table.AddOne());
    StartFrom(disk_.Image());
    EXPECT_EQ(table.Value(), before + 2);
  }
}

TEST_F(WriteLogTest, ASaveThatFailsLetsWritesGoOnAndIsTriedAgain) {
  TakeTurns(2);
  FailAll("rename", absl::UnknownError("EIO"));
  clock_.Advance(absl::Seconds(60));
  EXPECT_FALSE(network_.is_healthy);
  Must(RemoteCounter("a").AddOne());
  disk_.before = nullptr;
  clock_.Advance(absl::Seconds(2));
  EXPECT_TRUE(network_.is_healthy);
  EXPECT_THAT(FilesEndingIn(".log"), testing::IsEmpty());
  StartFrom(disk_.Image());
  EXPECT_EQ(TurnsTaken(), 3);
}

TEST_F(WriteLogTest, AReplayedStepLeavesOutWhatTheFirstOneDid) {
  options_.max_memory = 40'000;
  options_.train_when_full = true;
  Start();
  RemoteCounter table, other;
  Must(table.Add({"a", "removed"}));
  Gradient early = table.One({"a", "removed"});
  Must(other.Remove({"removed"}));
  Must(table.Apply(std::move(early)));
  KeyNames too_many = NumberedKeys(1000);
  too_many.push_back("a");
  Must(table.AddOne(too_many));
  EXPECT_EQ(table.Describe().rows, 1);
  EXPECT_EQ(table.Value(), 2);
  const std::string expected = table.Saved();
  options_.max_memory = 0;
  StartFrom(disk_.Image());
  EXPECT_EQ(table.Saved(), expected);
}

}  // namespace
}  // namespace carls::test
