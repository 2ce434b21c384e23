#include "kernels/server/data_directory.h"

#include <filesystem>

#include "absl/functional/bind_front.h"
#include "absl/log/log.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/base/status.h"
#include "kernels/config/saved_options.h"
#include "kernels/format/file_header.h"
#include "kernels/format/table_reader.h"
#include "kernels/io/files.h"
#include "kernels/io/guarded.h"
#include "kernels/io/sharded_files.h"
#include "kernels/model/keys.h"
#include "kernels/service/codec.h"

namespace carls {
namespace {

namespace fs = std::filesystem;

constexpr char kTableEnding[] = ".carls";
constexpr char kLedgerEnding[] = ".ledger";
constexpr char kMarkEnding[] = ".dropped";

}  // namespace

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

std::string DataDirectory::MarkOf(absl::string_view name, int64_t id) const {
  return absl::StrCat(StemOf(name), ".", id, kMarkEnding);
}

absl::StatusOr<bool> DataDirectory::IsDropped(absl::string_view name,
                                              int64_t id) const {
  const absl::Status found = files_.Stat(MarkOf(name, id)).status();
  if (found.ok() || absl::IsNotFound(found)) return found.ok();
  return found;
}

absl::Status DataDirectory::RemoveDropped(bool marks) const {
  CARLS_ASSIGN_OR_RETURN(const auto names, files_.List(path_));
  for (const std::string& name : names) {
    const fs::path mark = fs::path(path_) / name;
    if (mark.extension() != kMarkEnding) continue;
    const std::string stem = mark.parent_path() / mark.stem().stem();
    // Files with another id are those of a later table of that name.
    if (const auto ledger = ReadLedger(stem + kLedgerEnding);
        ledger.ok() &&
        mark.stem().extension() == absl::StrCat(".", ledger->table_id)) {
      CARLS_RETURN_IF_ERROR(files_.Sync(path_));
      // Without its ledger, a table's file would pass for a new one.
      CARLS_RETURN_IF_ERROR(RemoveLastingly(stem + kTableEnding));
      CARLS_RETURN_IF_ERROR(RemoveLastingly(stem + kLedgerEnding));
    } else if (!ledger.ok() && !absl::IsNotFound(ledger.status())) {
      return ledger.status();
    }
    if (marks) CARLS_RETURN_IF_ERROR(RemoveLastingly(mark));
  }
  return absl::OkStatus();
}

absl::Status DataDirectory::Open() {
  auto lock = LockDirectory(path_);
  if (!lock.ok())
    return absl::Status(
        lock.status().code(),
        absl::StrCat("Cannot use ", path_,
                     " as a data directory: ", lock.status().message()));
  if (!(lock_ = *std::move(lock)))
    return absl::FailedPreconditionError(
        "Another server is using the data directory " + path_ + ".");
  CARLS_RETURN_IF_ERROR(RemoveDropped(false));
  CARLS_ASSIGN_OR_RETURN(const auto names, files_.List(path_));
  for (const std::string& name : names) {
    const fs::path file = fs::path(path_) / name;
    // What a save that was killed left behind.
    if (IsTemporaryFile(name)) files_.Remove(file).IgnoreError();
    if (file.extension() == kTableEnding)
      CARLS_RETURN_IF_ERROR(LoadTable(file));
  }
  CARLS_ASSIGN_OR_RETURN(int64_t next, Replay());
  int64_t least = 1;
  for (const Catalog::Entry& table : catalog_.All())
    least = std::max(least, table->position() + 1);
  log_.StartAt(std::max(next, least));
  catalog_.KeepIn(log_, absl::bind_front(&DataDirectory::Erase, this));
  if (next == 0 || next >= least) return absl::OkStatus();
  // Checkpoints are ahead of a log that had failed, and would leave a gap in
  // it.
  CARLS_RETURN_IF_ERROR(SaveChanged());
  return log_.DropBefore(least);
}

absl::StatusOr<int64_t> DataDirectory::Replay() const {
  const auto take = [&](const pb::LogEntry& entry, const Ledger& ledger,
                        const ByteSource& rows) -> absl::Status {
    if (!catalog_.Find(entry.table, ledger.table_id).ok()) {
      const auto is_dropped = IsDropped(entry.table, ledger.table_id);
      if (is_dropped.value_or(true)) return is_dropped.status();
    }
    if (!catalog_.Find(entry.table, 0).ok()) {
      CARLS_ASSIGN_OR_RETURN(const FileHeader header, ReadHeader(rows));
      if (header.base || header.name != entry.table)
        return absl::DataLossError(absl::StrCat(
            rows.name(), " changes table \"", entry.table, "\", but ",
            StemOf(entry.table), kTableEnding, " is missing."));
      CARLS_ASSIGN_OR_RETURN(const TableOptions options,
                             SavedOptions(rows, header));
      catalog_.Adopt(std::make_unique<HostedTable>(
          options, Ledger{ledger.table_id, {}}, catalog_.budget(), &log_));
    }
    return (*catalog_.Find(entry.table, 0))
        ->Replay(entry, ledger, rows, threads_);
  };
  CARLS_ASSIGN_OR_RETURN(const auto paths, ListLog(path_));
  int64_t next = paths.empty() ? 0 : paths.begin()->first;
  for (const auto& [first, path] : paths) {
    if (first != next)
      return absl::DataLossError(absl::StrCat("The log lacks the entries from ",
                                              next, " on, before ", path, "."));
    CARLS_ASSIGN_OR_RETURN(const auto file, OpenFile(path));
    CARLS_ASSIGN_OR_RETURN(const uint64_t whole,
                           ReadEntries(*file, next, take));
    if (whole < file->size()) {
      if (first != paths.rbegin()->first)
        return absl::DataLossError(absl::StrCat(
            path, " is damaged in the entry at byte ", whole, "."));
      LOG(WARNING) << path
                   << " ends in a write that was cut short, and is dropped.";
      CARLS_RETURN_IF_ERROR(files_.Truncate(path, whole));
    }
    // A process that was killed may not have synced what is now served. If
    // that fails, a second try would prove nothing: the tables must be saved.
    log_.Fail(files_.Sync(path));
  }
  CARLS_RETURN_IF_ERROR(files_.Sync(path_));
  return next;
}

absl::Status DataDirectory::LoadTable(const std::string& file) const {
  CARLS_ASSIGN_OR_RETURN(const auto source, OpenSave(file));
  CARLS_ASSIGN_OR_RETURN(const FileHeader header,
                         InspectTable(*source, false, threads_));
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
      std::make_unique<HostedTable>(options, *ledger, catalog_.budget(), &log_);
  if (header.base) return NotAtBase(*source);
  CARLS_RETURN_IF_ERROR(table->Load(*source, header.mark, threads_));
  catalog_.Adopt(std::move(table));
  return absl::OkStatus();
}

absl::Status DataDirectory::SaveChanged() const {
  absl::Status saved;
  for (const Catalog::Entry& table : catalog_.All()) {
    const auto save = [&](HostedTable::SaveRows rows, const Ledger& ledger) {
      const std::string stem = StemOf(table->options().name);
      return WriteAtomically(stem + kTableEnding, [&](ByteSink sink) {
        CARLS_RETURN_IF_ERROR(rows(sink));
        // No table may get ahead of the others' log. If that has failed, it is
        // these files that mend it.
        log_.Sync().IgnoreError();
        // In this order, a crash between the two cannot make a repeated write
        // count twice.
        return WriteLedger(stem + kLedgerEnding, ledger);
      });
    };
    saved.Update(Guarded([&] { return table->SaveIfChanged(save, threads_); }));
  }
  return saved;
}

absl::Status DataDirectory::Erase(HostedTable& table,
                                  absl::FunctionRef<void()> forget) {
  absl::MutexLock lock(files_mutex_);
  // The drop must not get ahead of the other tables' writes.
  log_.Sync().IgnoreError();
  const std::string& name = table.options().name;
  const absl::Status marked = WriteAtomically(
      MarkOf(name, table.id()), [](ByteSink) { return absl::OkStatus(); });
  // A mark that is there, though perhaps not synced, drops it at the next
  // start.
  if (marked.ok() || IsDropped(name, table.id()).value_or(false)) forget();
  CARLS_RETURN_IF_ERROR(marked);
  return RemoveDropped(false);
}

absl::Status DataDirectory::Compact() {
  absl::MutexLock lock(files_mutex_);
  const absl::Status status = Guarded([&] {
    // First, since a new table may have the name of a dropped one.
    CARLS_RETURN_IF_ERROR(RemoveDropped(false));
    // No write has begun since such a failure, so the tables' files will hold
    // all.
    const bool has_failed = !log_.failure().ok();
    const int64_t next = log_.Roll();
    CARLS_RETURN_IF_ERROR(SaveChanged());
    CARLS_RETURN_IF_ERROR(log_.DropBefore(has_failed ? INT64_MAX : next));
    if (has_failed) log_.Recover();
    return RemoveDropped(true);
  });
  log_.NoteCompaction(status);
  return status;
}

}  // namespace carls
