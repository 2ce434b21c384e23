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
#include "sanitize/address/mutate_bytes.h"
#include "sanitize/address/mutate_file.h"

namespace carls::sanitize {
namespace {

std::string ValidFile(const Workload& workload, Dice& dice) {
  const Threads one_thread;
  Client table = LocalTable(workload.options, dice.OneIn(2));
  User user(table, workload, dice.Fork(), one_thread,
            dice.Below(User::kSamplers));
  ExpectOk(user.Fill());
  for (User::Action action : {&User::TrainLookup, &User::TakeStep,
                              &User::TrainLoss, &User::TrainLookup})
    ExpectOk((user.*action)());
  return ValueOf(SaveToString(table, one_thread));
}

// As Table.load takes them from the file, or as Table.restore has its own.
absl::StatusOr<TableOptions> OptionsFor(const ByteSource& source,
                                        const Workload& workload, Dice& dice) {
  if (dice.OneIn(3)) return workload.options;
  CARLS_ASSIGN_OR_RETURN(const FileHeader header,
                         InspectTable(source, dice.OneIn(2), {}));
  return ParseTableOptions(header.config);
}

absl::Status LoadAndUse(const std::string& file, const Workload& workload,
                        Dice& dice) {
  const StringSource source(file);
  CARLS_ASSIGN_OR_RETURN(const TableOptions options,
                         OptionsFor(source, workload, dice));
  Client table = LocalTable(options, dice.OneIn(2));
  CARLS_RETURN_IF_ERROR(table.Restore(source, !dice.OneIn(4), {}));
  UseBriefly(table, workload, 3, dice);
  // A save with a sketch is slow.
  if (options.min_count == 1 || dice.OneIn(16)) ExpectSaveLoads(table);
  return absl::OkStatus();
}

void ExpectChecksumsToNotice(const std::string& valid, Dice& dice) {
  std::string file = valid;
  MutateBytes(file, dice);
  const absl::Status status =
      InspectTable(StringSource(file), true, {}).status();
  Expect(file == valid ? status.ok() : absl::IsDataLoss(status),
         "changed bytes, and no others, are damage", status);
}

void FuzzChanges(const Workload& workload, Round& round) {
  const Threads one_thread;
  Client table = LocalTable(workload.options, true);
  User user(table, workload, round.dice.Fork(), one_thread);
  ExpectOk(user.Fill());
  const std::string whole = ValueOf(user.SaveVersion(1, 0));
  ExpectOk(table.Run(calls::Add{{"12345678"}}, {}));
  ExpectOk((user.*round.dice.OneOf({&User::Remove, &User::Tag}))());
  const std::string valid = ValueOf(user.SaveVersion(2, 1));
  if (!ValueOf(ReadHeader(StringSource(valid))).base) return;
  const auto restore = [&](const std::string& file) {
    return table.Run(
        calls::Restore{StringSource(file), true, {{"a version", file.size()}}},
        {});
  };
  for (int i = 0; i < 25; ++i, ++round.tally["files of changes"]) {
    ExpectOk(restore(whole));
    ExpectOkOrRefusal(restore(MutateRecords(valid, round.dice)));
    UseBriefly(table, workload, 2, round.dice);
    if (workload.options.min_count == 1) ExpectSaveLoads(table);
  }
}

void FuzzDataDirectory(const std::string& valid, const Workload& workload,
                       Round& round) {
  const auto directory = ValueOf(DataDirectory::Open(round.scratch));
  const auto new_log = [&] { return WriteLog(round.scratch, false, [] {}); };
  {
    WriteLog log = new_log();
    HostedTable hosted(workload.options, {7, {{1, 2}, {3, 4}}}, nullptr, &log);
    ExpectOk(hosted.Write(5, 6, [&](int64_t) {
      return hosted.store().Run(calls::Restore{StringSource(valid), true}, {});
    }));
    ExpectOk(directory->SaveIfChanged(hosted, log, {}));
    ExpectOk(hosted.Write(5, 7, [&](int64_t) {
      return hosted.store().Run(calls::Add{{"12345678"}}, {});
    }));
    auto gradients = ValueOf(
        UnpackGradients(ValueOf(ReadHeader(StringSource(valid))).client.waiting,
                        workload.options, {}));
    calls::Apply step = {absl::MakeSpan(gradients)};
    ExpectOk(hosted.Write(
        5, 8, [&](int64_t) { return hosted.store().Run(step, {}); }, nullptr,
        &step));
  }
  const std::string stem = round.scratch / workload.options.name;
  for (const std::string& path :
       {stem + ".carls", stem + ".ledger", LogPath(round.scratch, 1)}) {
    std::stringstream whole;
    whole << std::ifstream(path).rdbuf();
    Expect(!whole.str().empty(), "the data directory has all its files");
    for (int i = 0; i < 15; ++i, ++round.tally["data directories"]) {
      std::ofstream(path) << MutateRecords(whole.str(), round.dice);
      WriteLog log = new_log();
      Catalog catalog;
      ExpectOkOrRefusal(directory->Load(catalog, log, {}));
    }
    std::ofstream(path) << whole.str();
  }
  for (const auto& file : std::filesystem::directory_iterator(round.scratch))
    std::filesystem::remove(file);
}

}  // namespace

void FuzzTableFiles(Round& round) {
  Dice& dice = round.dice;
  const Workload workload = ChooseWorkload(round, Size::kTiny);
  const std::string valid = ValidFile(workload, dice);
  int loaded = 0;
  for (int i = 0; i < 200; ++i, ++round.tally["files"]) {
    if (dice.OneIn(10)) {
      ExpectChecksumsToNotice(valid, dice);
      continue;
    }
    const std::string file = MutateRecords(valid, dice);
    const absl::Status status = LoadAndUse(file, workload, dice);
    ExpectOkOrRefusal(status);
    loaded += status.ok() && file != valid;
  }
  Expect(loaded > 0, "some changed files get past the parser");
  round.tally["files loaded"] += loaded;
  FuzzChanges(workload, round);
  FuzzDataDirectory(valid, workload, round);
}

}  // namespace carls::sanitize
