#include "kernels/server/data_directory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>
#include <cerrno>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "generated/protos.h"
#include "kernels/base/status.h"
#include "kernels/config/proto.h"
#include "kernels/config/saved_options.h"
#include "kernels/format/file_header.h"
#include "kernels/format/records.h"
#include "kernels/format/table_reader.h"
#include "kernels/io/files.h"
#include "kernels/io/sharded_files.h"
#include "kernels/model/keys.h"
#include "kernels/model/options.h"
#include "kernels/service/codec.h"
#include "kernels/store/calls.h"

namespace carls {
namespace {

namespace fs = std::filesystem;

constexpr char kTableEnding[] = ".carls";
constexpr char kLedgerEnding[] = ".ledger";

absl::Status Carry(Codec::Mode mode, Ledger& ledger, pb::Ledger& message) {
  const TableOptions unused;
  Codec codec(mode, unused);
  codec.Value(message.table_id, ledger.table_id);
  codec.Array(message.writes, ledger.writes);
  codec.Array(message.removals, ledger.removals.entries);
  codec.Value(message.forgotten_removals, ledger.removals.forgotten);
  return codec.status();
}

absl::Status WriteLedger(const std::string& path, Ledger ledger) {
  pb::Ledger message;
  CARLS_RETURN_IF_ERROR(Carry(Codec::Mode::kWrite, ledger, message));
  const std::string bytes(Serialize(message));
  return WriteAtomically(path, [&](ByteSink sink) {
    return RecordWriter(sink, {}).Write({bytes});
  });
}

absl::StatusOr<Ledger> ReadLedger(const std::string& path) {
  CARLS_ASSIGN_OR_RETURN(const auto file, OpenFile(path));
  const auto read = [&]() -> absl::StatusOr<Ledger> {
    CARLS_ASSIGN_OR_RETURN(const Record record, Record::At(*file, 0));
    CARLS_ASSIGN_OR_RETURN(const std::string bytes, record.Read());
    CARLS_ASSIGN_OR_RETURN(auto message, Parse<pb::Ledger>(absl::Cord(bytes)));
    Ledger ledger;
    CARLS_RETURN_IF_ERROR(Carry(Codec::Mode::kRead, ledger, message));
    if (record.end() != file->size()) return absl::DataLossError("");
    return ledger;
  };
  absl::StatusOr<Ledger> ledger = read();
  if (ledger.ok()) return ledger;
  return absl::DataLossError(
      absl::StrCat(path,
                   " is damaged. It holds no rows: without it the server "
                   "starts, and clients must open the table anew."));
}

}  // namespace

absl::StatusOr<std::unique_ptr<DataDirectory>> DataDirectory::Open(
    const std::string& given) {
  std::error_code error;
  // The process may move to another directory later.
  const std::string path = fs::absolute(given, error);
  if (!error) fs::create_directories(path, error);
  const int lock = error ? -1
                         : open((path + "/LOCK").c_str(),
                                O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (lock < 0) {
    return absl::ErrnoToStatus(
        error ? error.value() : errno,
        absl::StrCat("Cannot use ", given, " as a data directory"));
  }
  std::unique_ptr<DataDirectory> directory(new DataDirectory(path, lock));
  if (flock(lock, LOCK_EX | LOCK_NB) == 0) return directory;
  if (errno != EWOULDBLOCK)
    return absl::ErrnoToStatus(errno, absl::StrCat("Cannot lock ", path));
  return absl::FailedPreconditionError(
      absl::StrCat("Another server is using the data directory ", path, "."));
}

DataDirectory::~DataDirectory() { close(lock_); }

std::string DataDirectory::StemOf(absl::string_view name) const {
  constexpr size_t kLongest = 200;
  std::string stem;
  for (unsigned char c : name) {
    stem += absl::ascii_isalnum(c) || c == '_' || c == '-'
                ? std::string(1, c)
                : absl::StrFormat("%%%02X", c);
  }
  if (stem.size() > kLongest)
    stem = absl::StrFormat("%s~%016x", stem.substr(0, kLongest),
                           Fingerprint(name));
  return fs::path(path_) / stem;
}

absl::StatusOr<std::vector<std::unique_ptr<HostedTable>>> DataDirectory::Load(
    const std::shared_ptr<Budget>& budget, const Threads& threads) const {
  std::vector<std::unique_ptr<HostedTable>> tables;
  std::error_code error, ignored;
  for (fs::directory_iterator entry(path_, error), end; !error && entry != end;
       entry.increment(error)) {
    const fs::path file = entry->path();
    // What a save that was killed left behind.
    if (IsTemporaryFile(file.filename().string())) fs::remove(file, ignored);
    if (file.extension() != kTableEnding) continue;
    CARLS_ASSIGN_OR_RETURN(tables.emplace_back(),
                           LoadTable(file, budget, threads));
  }
  if (error)
    return absl::ErrnoToStatus(error.value(),
                               absl::StrCat("Cannot list ", path_));
  return tables;
}

absl::StatusOr<std::unique_ptr<HostedTable>> DataDirectory::LoadTable(
    const std::string& file, std::shared_ptr<Budget> budget,
    const Threads& threads) const {
  CARLS_ASSIGN_OR_RETURN(const auto source, OpenSave(file));
  CARLS_ASSIGN_OR_RETURN(const FileHeader header,
                         InspectTable(*source, false, threads));
  CARLS_ASSIGN_OR_RETURN(const TableOptions options,
                         SavedOptions(*source, header));
  const std::string stem = StemOf(header.name);
  if (file != stem + kTableEnding) {
    return absl::FailedPreconditionError(
        absl::StrCat(file, " holds table \"", header.name,
                     "\", so it must be named ", stem, kTableEnding, "."));
  }
  if (!header.client.waiting.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat(file,
                     " holds gradients that a client has yet to apply, and "
                     "that a server would lose. Restore it through a client."));
  }

  // A table that somebody put here has no ledger yet.
  absl::StatusOr<Ledger> ledger = ReadLedger(stem + kLedgerEnding);
  if (absl::IsNotFound(ledger.status())) {
    ledger = Ledger{NewId(), {}};
    CARLS_RETURN_IF_ERROR(WriteLedger(stem + kLedgerEnding, *ledger));
  }
  CARLS_RETURN_IF_ERROR(ledger.status());
  auto table =
      std::make_unique<HostedTable>(options, *ledger, std::move(budget));
  CARLS_RETURN_IF_ERROR(
      table->store().Run(calls::Restore{*source, true}, threads));
  return table;
}

absl::Status DataDirectory::SaveIfChanged(HostedTable& table,
                                          const Threads& threads) const {
  const std::string stem = StemOf(table.options().name);
  return table.SaveIfChanged([&](const Ledger& ledger) {
    // In this order, a crash between the two cannot make a repeated write count
    // twice.
    CARLS_RETURN_IF_ERROR(WriteLedger(stem + kLedgerEnding, ledger));
    return WriteAtomically(stem + kTableEnding, [&](ByteSink sink) {
      return table.store().Run(calls::Save{{}, sink}, threads);
    });
  });
}

}  // namespace carls
