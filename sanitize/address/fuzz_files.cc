#include <fstream>
#include <sstream>

#include "kernels/base/status.h"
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
  ExpectOk(user.Fill());
  for (User::Action action : {&User::TrainLookup, &User::TakeStep,
                              &User::TrainLoss, &User::TrainLookup})
    ExpectOk((user.*action)());
  return Expected(SaveToString(table, one_thread));
}

absl::Status LoadAndUse(const std::string& file, const Workload& workload,
                        size_t variant, Dice& dice) {
  const StringSource source(file);
  // As Table.restore has its own options, or Table.load takes the file's.
  TableOptions options = workload.options;
  if (variant % 2 == 0) {
    CARLS_ASSIGN_OR_RETURN(const FileHeader header,
                           InspectTable(source, variant == 0, {}));
    CARLS_ASSIGN_OR_RETURN(options, ParseTableOptions(header.config));
  }
  Client table = LocalTable(options, dice.OneIn(2));
  CARLS_RETURN_IF_ERROR(table.Restore(source, variant != 3, {}));
  UseBriefly(table, workload, 3, dice);
  // A save with a sketch is slow.
  if (options.min_count == 1) ExpectSaveLoads(table);
  return absl::OkStatus();
}

void FuzzSave(Round& round, Input& input) {
  const Workload workload = ChooseWorkload(round, Size::kTiny);
  std::string file = input.FileFor([&, dice = round.dice.Fork()] {
    return std::vector{ValidFile(workload, dice)};
  });
  if (!input.Accepts(LoadAndUse(file, workload, input.variant(), round.dice)))
    return;
  round.dice.Among(file) ^= 1 << round.dice.Below(8);
  const absl::Status status =
      InspectTable(StringSource(file), true, {}).status();
  Expect(absl::IsDataLoss(status), "a changed bit is damage", status);
}

void FuzzChanges(Round& round, Input& input) {
  const Workload workload = ChooseWorkload(round, Size::kTiny);
  const Threads one_thread;
  Client table = LocalTable(workload.options, true);
  User user(table, workload, round.dice.Fork(), one_thread);
  const auto restore = [&](const std::string& file) {
    return table.Run(
        calls::Restore{StringSource(file), true, {{"a version", file.size()}}},
        {});
  };
  ExpectOk(user.Fill());
  const std::string whole = Expected(user.SaveVersion(1, 0));
  const std::string changes = input.FileFor([&] {
    ExpectOk(table.Run(calls::Add{{"12345678"}}, {}));
    ExpectOk(input.variant() == 0 ? user.Remove() : user.Tag());
    return std::vector{Expected(user.SaveVersion(2, 1))};
  });
  ExpectOk(restore(whole));
  input.Accepts(restore(changes));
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
    ExpectOk(kept.directory.Open());
    kept.catalog.Adopt(std::make_shared<HostedTable>(
        workload.options, Ledger{7, {{1, 2}, {3, 4}}}, nullptr, &kept.log));
    HostedTable& hosted = *kept.catalog.All()[0];
    ExpectOk(hosted.Write(5, 6, [&](int64_t) {
      return hosted.store().Run(calls::Restore{StringSource(valid), true}, {});
    }));
    ExpectOk(kept.directory.SaveChanged());
    ExpectOk(hosted.Write(5, 7, [&](int64_t) {
      return hosted.store().Run(calls::Add{{"12345678"}}, {});
    }));
    auto gradients = Expected(UnpackGradients(
        Expected(ReadHeader(StringSource(valid))).client.waiting,
        workload.options, {}));
    calls::Apply step = {absl::MakeSpan(gradients)};
    ExpectOk(hosted.Write(
        5, 8, [&](int64_t) { return hosted.store().Run(step, {}); }, nullptr,
        &step));
  }
  const std::string stem = round.scratch / workload.options.name;
  const std::string paths[] = {stem + ".carls", stem + ".ledger",
                               LogPath(round.scratch, 1)};
  std::stringstream whole;
  whole << std::ifstream(paths[input.variant()]).rdbuf();
  Expect(!whole.str().empty(), "the data directory has all its files");
  std::ofstream(paths[input.variant()])
      << input.FileFor([&] { return std::vector{whole.str()}; });
  input.Accepts(Kept(round.scratch).directory.Open());
}

}  // namespace

const Target kSaves = {FuzzSave, 4};
const Target kChanges = {FuzzChanges, 2};
const Target kDataDirectories = {FuzzDataDirectory, 3};

}  // namespace carls::sanitize
