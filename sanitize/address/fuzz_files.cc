#include <fstream>
#include <sstream>

#include "kernels/base/threads.h"
#include "kernels/client/client.h"
#include "kernels/config/config.h"
#include "kernels/format/file_header.h"
#include "kernels/format/records.h"
#include "kernels/format/table_reader.h"
#include "kernels/model/options.h"
#include "kernels/server/data_directory.h"
#include "kernels/server/hosted_table.h"
#include "kernels/store/calls.h"
#include "sanitize/address/aftermath.h"
#include "sanitize/address/fuzzers.h"

namespace carls::sanitize {
namespace {

std::string ValidFile(const Workload& workload, Dice dice) {
  const Threads one_thread;
  Client table = LocalTable(workload.options, dice.OneIn(2));
  User user(table, workload, dice.Fork(), one_thread,
            dice.Below(User::kSamplers));
  user.Fill();
  for (User::Action action : {&User::TrainLookup, &User::TakeStep,
                              &User::TrainLoss, &User::TrainLookup})
    (user.*action)();
  return SaveToString(table, one_thread);
}

void LoadAndUse(const std::string& file, const Workload& workload,
                size_t variant, Dice& dice) {
  const StringSource source(file);
  // As Table.restore has its own options, or Table.load takes the file's.
  TableOptions options = workload.options;
  if (variant % 2 == 0) {
    const FileHeader header = InspectTable(source, variant == 0, {});
    options = ParseTableOptions(header.config);
  }
  Client table = LocalTable(options, dice.OneIn(2));
  table.Restore(source, variant != 3, {});
  UseBriefly(table, workload, 3, dice);
  // A save with a sketch is slow.
  if (options.min_count == 1) ExpectSaveLoads(table);
}

void FuzzSave(Round& round, Input& input) {
  const Workload workload = ChooseWorkload(round, Size::kTiny);
  std::string file = input.FileFor([&, dice = round.dice.Fork()] {
    return std::vector{ValidFile(workload, dice)};
  });
  if (!input.Accepts(
          STATUS_OF(LoadAndUse(file, workload, input.variant(), round.dice))))
    return;
  round.dice.Among(file) ^= 1 << round.dice.Below(8);
  const absl::Status status =
      STATUS_OF(InspectTable(StringSource(file), true, {}));
  Expect(absl::IsDataLoss(status), "a changed bit is damage", status);
}

void FuzzChanges(Round& round, Input& input) {
  const Workload workload = ChooseWorkload(round, Size::kTiny);
  const Threads one_thread;
  Client table = LocalTable(workload.options, true);
  User user(table, workload, round.dice.Fork(), one_thread);
  const auto restore = [&](const std::string& file) {
    table.Run(
        calls::Restore{StringSource(file), true, {{"a version", file.size()}}},
        {});
  };
  user.Fill();
  const std::string whole = user.SaveVersion(1, 0);
  const std::string changes = input.FileFor([&] {
    table.Run(calls::Add{{"12345678"}}, {});
    input.variant() == 0 ? user.Remove() : user.Tag();
    return std::vector{user.SaveVersion(2, 1)};
  });
  restore(whole);
  input.Accepts(STATUS_OF(restore(changes)));
  UseBriefly(table, workload, 2, round.dice);
  if (workload.options.min_count == 1) ExpectSaveLoads(table);
}

// A server's files, without its threads.
struct Kept {
  explicit Kept(const std::string& path)
      : log(path, false), directory(path, catalog, log, threads) {}

  const Threads threads = {};
  Catalog catalog;
  WriteLog log;
  DataDirectory directory;
};

void FuzzDataDirectory(Round& round, Input& input) {
  const Workload workload = ChooseWorkload(round, Size::kTiny);
  const std::string valid = ValidFile(workload, round.dice.Fork());
  {
    Kept kept(round.scratch);
    kept.directory.Open();
    kept.catalog.Adopt(std::make_shared<HostedTable>(
        workload.options, Ledger{7, {{1, 2}, {3, 4}}}, nullptr, &kept.log));
    HostedTable& hosted = *kept.catalog.All()[0];
    hosted.Write(5, 6, [&](int64_t) {
      hosted.store().Run(calls::Restore{StringSource(valid), true}, {});
    });
    kept.directory.SaveChanged();
    hosted.Write(5, 7, [&](int64_t) {
      hosted.store().Run(calls::Add{{"12345678"}}, {});
    });
    auto gradients = UnpackGradients(
        ReadHeader(StringSource(valid)).client.waiting, workload.options, {});
    calls::Apply step = {absl::MakeSpan(gradients)};
    hosted.Write(
        5, 8, [&](int64_t) { hosted.store().Run(step, {}); }, nullptr, &step);
  }
  const std::string stem = round.scratch / workload.options.name;
  const std::string paths[] = {stem + ".carls", stem + ".ledger",
                               LogPath(round.scratch, 1)};
  std::stringstream whole;
  whole << std::ifstream(paths[input.variant()]).rdbuf();
  Expect(!whole.str().empty(), "the data directory has all its files");
  std::ofstream(paths[input.variant()])
      << input.FileFor([&] { return std::vector{whole.str()}; });
  input.Accepts(STATUS_OF(Kept(round.scratch).directory.Open()));
}

}  // namespace

const Target kSaves = {FuzzSave, 4};
const Target kChanges = {FuzzChanges, 2};
const Target kDataDirectories = {FuzzDataDirectory, 3};

}  // namespace carls::sanitize
