#include "kernels/server/data_directory.h"

#include "absl/strings/escaping.h"
#include "tests/cpp/server_fixture.h"

namespace carls::test {
namespace {

using DataDirectoryTest = ServerFixture;

// What Table.save writes of a table "t" whose rows all hold `value`.
std::string SaveOf(int rows, float value) {
  LocalCounter table(OptionsOf("t", CounterConfig()));
  Must(table.Assign(NumberedKeys(rows), value));
  return table.Saved();
}

TEST_F(DataDirectoryTest, OnlyChangedTablesAreSavedAndOnlyWhenItIsTime) {
  Start();
  RemoteCounter still("still"), busy("busy");
  clock_.Advance(absl::Seconds(59));
  EXPECT_THAT(FilesEndingIn(".carls"), testing::IsEmpty());
  clock_.Advance(absl::Seconds(1));
  EXPECT_THAT(FilesEndingIn(".carls"), testing::SizeIs(2));
  still.Value();
  Must(busy.AddOne());
  std::vector<std::string> replaced;
  disk_.before = [&](absl::string_view call, const std::string& path) {
    if (call == "rename") replaced.push_back(path);
    return absl::OkStatus();
  };
  clock_.Advance(absl::Seconds(120));
  EXPECT_THAT(FilesEndingIn(".log"), testing::IsEmpty());
  Stop();
  EXPECT_THAT(replaced,
              testing::ElementsAre("/data/busy.ledger", "/data/busy.carls"));
}

TEST_F(DataDirectoryTest, ANameNeverEscapesIt) {
  const std::vector<std::string> names = {"../up",
                                          "/abs",
                                          ".",
                                          "..",
                                          "a/b",
                                          "a%2Fb",
                                          "LOCK",
                                          "t.carls",
                                          std::string("é\0\n", 4),
                                          std::string(1000, 'n'),
                                          std::string(1001, 'n')};
  Start();
  for (size_t i = 0; i < names.size(); ++i)
    Must(RemoteCounter(names[i]).Assign({"a"}, i));
  Stop();
  EXPECT_THAT(FilesEndingIn(""),
              testing::Each(testing::MatchesRegex("/data/[^/]{0,255}")));
  Start();
  for (size_t i = 0; i < names.size(); ++i)
    EXPECT_EQ(RemoteCounter(names[i]).Value(), i);
}

TEST_F(DataDirectoryTest, ADamagedFileStopsTheStartAndStays) {
  Start();
  Must(RemoteCounter().AddOne());
  Stop();
  const DiskImage whole = disk_.Image();
  for (const std::string path : {"/data/t.carls", "/data/t.ledger"}) {
    const std::string& bytes = whole.at(path);
    std::vector<std::string> damages = {bytes + "\n"};
    for (size_t place = 0; place < bytes.size(); ++place) {
      damages.push_back(bytes.substr(0, place));
      damages.emplace_back(bytes)[place] ^= 0x40;
    }
    const auto refusal = FailsWith(Code::kDataLoss, path);
    for (const std::string& damaged : damages) {
      DiskImage image = whole;
      image[path] = damaged;
      ASSERT_THAT(TryStartFrom(image), refusal) << absl::CHexEscape(damaged);
      ASSERT_EQ(disk_.Image(), image);
    }
  }
}

TEST_F(DataDirectoryTest, AStartRemovesWhatAKilledSaveLeft) {
  StartFrom(
      {{"/data/", ""}, {"/data/carls-1f.tmp", "half"}, {"/data/a.tmp", ""}});
  EXPECT_THAT(FilesEndingIn(".tmp"), testing::ElementsAre("/data/a.tmp"));
}

TEST_F(DataDirectoryTest, ASavedTableCanBePutInUnderItsNameEvenPastTheLimit) {
  EXPECT_THAT(
      TryStartFrom({{"/data/", ""}, {"/data/u.carls", SaveOf(1, 5)}}),
      FailsWith(Code::kFailedPrecondition, "must be named /data/t.carls"));
  options_.max_memory = 1;
  StartFrom({{"/data/", ""}, {"/data/t.carls", SaveOf(1, 5)}});
  EXPECT_EQ(RemoteCounter().Value("k0"), 5);
}

TEST_F(DataDirectoryTest, ALogDoesNotGoOntoAnotherFileOfItsTable) {
  // An entry holds all of the small table, and the large one's changes.
  for (const int rows : {1, 500}) {
    for (const bool has_mark : {false, true}) {
      StartFrom({{"/data/", ""}, {"/data/t.carls", SaveOf(rows, 1)}});
      if (has_mark) {
        Must(RemoteCounter().Assign({"k0"}, 6));
        Stop();
        Start();
      }
      Must(RemoteCounter().Assign({"k0"}, 7));
      const std::string log = FilesEndingIn(".log").at(0);
      DiskImage image = disk_.Image();
      StartFrom(image);
      EXPECT_EQ(RemoteCounter().Value("k0"), 7);

      if (rows > 1) {
        image.erase("/data/t.carls");
        EXPECT_THAT(TryStartFrom(image),
                    FailsWith(Code::kDataLoss, "t.carls is missing"));
      }
      image["/data/t.carls"] = SaveOf(rows, 2);
      EXPECT_THAT(TryStartFrom(image),
                  FailsWith(Code::kDataLoss,
                            "does not follow from the files of table "
                            "\"t\".*remove the \\*.log files"));
      image.erase(log);
      StartFrom(image);
      EXPECT_EQ(RemoteCounter().Saved(), SaveOf(rows, 2));
    }
  }
}

TEST_F(DataDirectoryTest, TwoServersDoNotShareIt) {
  Start();
  EXPECT_THAT(STATUS_OF(Server::Start(options_)),
              FailsWith(Code::kFailedPrecondition, "Another server .* /data"));
}

TEST_F(DataDirectoryTest, ALastSaveThatFailsCanBeRepeated) {
  Start();
  Must(RemoteCounter().AddOne());
  disk_.CreateDirectory("/data/t.carls");
  EXPECT_THAT(
      STATUS_OF(server_->Stop()),
      FailsWith(Code::kFailedPrecondition, "Could not write /data/t.carls"));
  disk_.Remove("/data/t.carls");
  Stop();
  EXPECT_THAT(FilesEndingIn(".log"), testing::IsEmpty());
  Start();
  EXPECT_EQ(RemoteCounter().Value(), 1);
}

TEST_F(DataDirectoryTest, ADropLastsThroughAKillAtEachOfItsSteps) {
  constexpr float kGone = -1;
  for (const bool was_saved : {false, true}) {
    StartFrom({});
    Must(TryOpen("a.b"));
    if (was_saved) clock_.Advance(absl::Seconds(60));
    Must(RemoteCounter("a.b").AddOne());
    Must(RemoteCounter("kept").AddOne());
    std::map<DiskImage, float> kills;
    float expected = 1;
    disk_.before = [&](absl::string_view, const std::string&) {
      if (expected == 1 && !FilesEndingIn(".dropped").empty()) expected = kGone;
      kills[disk_.Image()] = expected;
      return absl::OkStatus();
    };
    Must(Drop("a.b"));
    const auto note_kill = std::exchange(disk_.before, nullptr);
    kills[disk_.Image()] = kGone;
    // A later table of that name is not the one that was dropped.
    Must(RemoteCounter("a.b").Assign({"a"}, expected = 5));
    disk_.before = note_kill;
    Stop();
    disk_.before = nullptr;

    for (const auto& [image, value] : kills) {
      disk_.Load(image);
      for (int life = 0; life < 2; ++life) {
        Start();
        EXPECT_EQ(RemoteCounter("kept").Value(), 1);
        EXPECT_EQ(Has("a.b") ? RemoteCounter("a.b").Value() : kGone, value);
        Stop();
      }
      // The directory, and a table's two files.
      EXPECT_THAT(disk_.Image(), testing::SizeIs(value == kGone ? 3 : 5));
    }
  }
}

}  // namespace
}  // namespace carls::test
