// Fails each call to the disk in turn, and loads all that a
// crash of the machine may leave at each.

#include "kernels/io/files.h"
#include "tests/cpp/server_fixture.h"

namespace carls::test {
namespace {

// Two tables take turns to gain a key, and a third is dropped. Meanwhile the
// server saves, stops, is killed and starts.
class DiskFaults : public ServerFixture {
 protected:
  static constexpr int kNone = -1, kWrites = 7;

  struct Promises {
    std::set<int> acknowledged, lasting;
    int tried = 0;
    bool has_dropped = false;
  };

  DiskFaults() { options_.save_every_seconds = 1; }

  // Returns the calls to the disk.
  std::vector<std::string> Run(int failing) {
    std::vector<std::string> calls;
    promises_ = {};
    crashes_.clear();
    is_new_ = is_faultless_ = failing == kNone;
    disk_.Load({{"/data/", ""}});
    disk_.before = [&](absl::string_view call, const std::string&) {
      const int number = calls.size();
      calls.emplace_back(call);
      if (number == failing) is_new_ = true;
      if (call == "sync" || call == "rename" || call == "remove") NoteCrashes();
      return number == failing ? absl::UnknownError("EIO") : absl::OkStatus();
    };
    Work();
    disk_.before = nullptr;
    EXPECT_GE(promises_.acknowledged.size(), kWrites - 1u);
    for (const auto& [image, promises] : crashes_) {
      Check(image, promises);
      if (!HasFailure()) continue;
      for (const auto& [path, bytes] : image)
        ADD_FAILURE() << "Call " << failing << " left " << bytes.size()
                      << " bytes in " << path;
      break;
    }
    return calls;
  }

 private:
  void Work() {
    Patiently([&] { return TryStart(); });
    for (const char* name : {"a", "b", "c"})
      Patiently([&] { return TryOpen(name); });
    // The log has all of a small table in an entry, and a larger one's changes.
    Patiently([&] { return RemoteCounter("b").Add(NumberedKeys(200, 100)); });
    Write(2);
    clock_.Advance(absl::Seconds(1));
    Write(1);
    StopCleanly();

    Patiently([&] { return TryStart(); });
    Patiently([&] { return RemoteCounter("c").Add({"last"}); });
    Write(1);
    promises_.has_dropped = Drop("c").ok();
    EXPECT_FALSE(promises_.has_dropped && Has("c"));
    Write(2);
    Kill();

    Patiently([&] { return TryStart(); });
    Write(1);
    StopCleanly();
  }

  void StopCleanly() {
    Patiently([&] { return STATUS_OF(server_->Stop()); });
    server_.reset();
    promises_.lasting = promises_.acknowledged;
    NoteCrashes();
    is_new_ = is_faultless_;
  }

  void Patiently(absl::FunctionRef<absl::Status()> action) {
    if (action().ok()) return;
    clock_.Advance(absl::Seconds(2));
    Must(action());
  }

  void Write(int count) {
    while (count-- > 0) {
      AwaitHealth();
      const int number = promises_.tried++;
      if (RemoteCounter(TableOf(number)).AddOne({KeyOf(number)}).ok())
        promises_.acknowledged.insert(number);
      if (options_.sync_every_seconds == 0)
        promises_.lasting = promises_.acknowledged;
      NoteCrashes();
    }
    AwaitHealth();
  }

  void AwaitHealth() {
    if (!network_.is_healthy) clock_.Advance(absl::Seconds(2));
  }

  // An image must keep the last promises that were made while it was possible.
  void NoteCrashes() {
    if (!is_new_) return;
    for (DiskImage image : disk_.Crashes()) {
      // A start removes these unread.
      for (auto file = image.begin(); file != image.end();)
        file = IsTemporaryFile(NameOf(file->first)) ? image.erase(file)
                                                    : std::next(file);
      Promises& kept = crashes_.try_emplace(image, promises_).first->second;
      kept.lasting = promises_.lasting;
      kept.has_dropped = promises_.has_dropped;
    }
  }

  void Check(const DiskImage& image, const Promises& promises) {
    disk_.Load(image);
    Loaded loaded;
    ASSERT_EQ(loaded.status, absl::OkStatus());
    EXPECT_FALSE(promises.has_dropped &&
                 STATUS_OF(loaded.catalog.Find("c", 0)).ok());
    bool has_all_before = true;
    for (int number = 0; number < kWrites; ++number) {
      const float value = loaded.Value(TableOf(number), KeyOf(number));
      EXPECT_GE(value, promises.lasting.count(number)) << number;
      EXPECT_LE(value, number < promises.tried) << number;
      // On a disk that works, all tables come back to one instant.
      EXPECT_LE(value, has_all_before || !is_faultless_) << number;
      has_all_before &= value == 1;
    }
  }

  static std::string TableOf(int write) { return write % 2 ? "b" : "a"; }
  static std::string KeyOf(int write) { return absl::StrCat("k", write); }

  Promises promises_;
  std::map<DiskImage, Promises> crashes_;
  bool is_faultless_ = false;
  // From the fault to the next stop. Else the run without one has had the same.
  bool is_new_ = false;
};

TEST_F(DiskFaults, NoFaultAndNoCrashLosesAWriteThatWasSyncedBeforeItsReply) {
  options_.sync_every_seconds = 0;
  const std::vector<std::string> calls = Run(kNone);
  EXPECT_THAT(calls, testing::IsSupersetOf({"create", "write", "sync", "close",
                                            "rename", "remove", "open", "read",
                                            "stat", "list", "mkdir", "lock"}));
  for (size_t call = 0; call < calls.size() && !HasFailure(); ++call) Run(call);
}

TEST_F(DiskFaults, WithoutSyncsACrashLeavesOneInstantAndAStopLosesNothing) {
  options_.sync_every_seconds = 1000;
  const size_t calls = Run(kNone).size();
  for (size_t call = 0; call < calls && !HasFailure(); ++call) Run(call);
}

}  // namespace
}  // namespace carls::test
