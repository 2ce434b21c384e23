#include "kernels/server/data_directory.h"

#include <algorithm>
#include <filesystem>

#include "absl/functional/bind_front.h"
#include "absl/log/log.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/config/config.h"
#include "kernels/format/file_header.h"
#include "kernels/format/table_reader.h"
#include "kernels/io/files.h"
#include "kernels/model/keys.h"
#include "kernels/platform/clock.h"
#include "kernels/platform/guarded.h"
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

bool DataDirectory::IsDropped(absl::string_view name, int64_t id) const {
  const auto stat = [&] { return files_.Stat(MarkOf(name, id)); };
  return Attempt(stat, Code::kNotFound).has_value();
}

void DataDirectory::RemoveDropped(bool marks) const {
  for (const std::string& name : files_.List(path_)) {
    const fs::path mark = fs::path(path_) / name;
    if (mark.extension() != kMarkEnding) continue;
    const std::string stem = mark.parent_path() / mark.stem().stem();
    // Files with another id are those of a later table of that name.
    if (const auto ledger = ReadLedger(stem + kLedgerEnding);
        ledger &&
        mark.stem().extension() == absl::StrCat(".", ledger->table_id)) {
      files_.Sync(path_);
      // Without its ledger, a table's file would pass for a new one.
      RemoveLastingly(stem + kTableEnding);
      RemoveLastingly(stem + kLedgerEnding);
    }
    if (marks) RemoveLastingly(mark);
  }
}

void DataDirectory::Open() {
  try {
    lock_ = LockDirectory(path_);
  } catch (const Failure& failure) {
    Fail(failure.code(), "Cannot use ", path_,
         " as a data directory: ", failure.message());
  }
  if (!lock_)
    Fail(Code::kFailedPrecondition,
         "Another server is using the data directory ", path_, ".");
  RemoveDropped(false);
  for (const std::string& name : files_.List(path_)) {
    const fs::path file = fs::path(path_) / name;
    // What a save that was killed left behind.
    if (IsTemporaryFile(name)) TryRemove(file);
    if (file.extension() == kTableEnding) LoadTable(file);
  }
  const int64_t next = Replay();
  int64_t least = 1;
  for (const Catalog::Entry& table : catalog_.All())
    least = std::max(least, table->position() + 1);
  log_.StartAt(std::max(next, least));
  catalog_.KeepIn(log_, absl::bind_front(&DataDirectory::Erase, this));
  if (next == 0 || next >= least) return;
  // Checkpoints are ahead of a log that had failed, and would leave a gap in
  // it.
  SaveChanged();
  log_.DropBefore(least);
}

int64_t DataDirectory::Replay() const {
  const auto take = [&](const pb::LogEntry& entry, const Ledger& ledger,
                        const ByteSource& rows) {
    const auto has = [&](int64_t id) {
      return Succeeds([&] { catalog_.Find(entry.table, id); });
    };
    if (!has(ledger.table_id) && IsDropped(entry.table, ledger.table_id))
      return;
    if (!has(0)) {
      const FileHeader header = ReadHeader(rows);
      if (header.base || header.name != entry.table)
        Fail(Code::kDataLoss, rows.name(), " changes table \"", entry.table,
             "\", but ", StemOf(entry.table), kTableEnding, " is missing.");
      const TableOptions options = SavedOptions(rows, header);
      catalog_.Adopt(
          catalog_.Make(options, Ledger{ledger.table_id, {}}, &log_));
    }
    catalog_.Find(entry.table, 0)->Replay(entry, ledger, rows, threads_);
  };
  const auto paths = ListLog(path_);
  int64_t next = paths.empty() ? 0 : paths.begin()->first;
  for (const auto& [first, path] : paths) {
    if (first != next)
      Fail(Code::kDataLoss, "The log lacks the entries from ", next,
           " on, before ", path, ".");
    const auto file = OpenFile(path);
    const uint64_t whole = ReadEntries(*file, next, take);
    if (whole < file->size()) {
      if (first != paths.rbegin()->first)
        Fail(Code::kDataLoss, path, " is damaged in the entry at byte ", whole,
             ".");
      LOG(WARNING) << path
                   << " ends in a write that was cut short, and is dropped.";
      files_.Truncate(path, whole);
    }
    // A process that was killed may not have synced what is now served. If
    // that fails, a second try would prove nothing: the tables must be saved.
    log_.NoteResult(StatusOf([&, &path = path] { files_.Sync(path); }));
  }
  files_.Sync(path_);
  return next;
}

void DataDirectory::LoadTable(const std::string& file) const {
  const auto source = OpenSave(file);
  const FileHeader header = InspectTable(*source, false, threads_);
  const TableOptions options = SavedOptions(*source, header);
  const std::string stem = StemOf(header.name);
  if (file != stem + kTableEnding) {
    Fail(Code::kFailedPrecondition, file, " holds table \"", header.name,
         "\", so it must be named ", stem, kTableEnding, ".");
  }
  if (!header.client.waiting.empty()) {
    Fail(Code::kFailedPrecondition, file,
         " holds gradients that a client has yet to apply, and "
         "that a server would lose. Restore it through a client.");
  }

  // A table that somebody put here has no ledger yet.
  std::optional<Ledger> ledger = ReadLedger(stem + kLedgerEnding);
  if (!ledger) {
    ledger = Ledger{NewId(), {}};
    WriteLedger(stem + kLedgerEnding, *ledger);
  }
  auto table = catalog_.Make(options, *ledger, &log_);
  if (header.base) FailNotAtBase(*source);
  table->Load(*source, header.mark, threads_);
  catalog_.Adopt(std::move(table));
}

void DataDirectory::SaveChanged() const {
  absl::Status saved;
  for (const Catalog::Entry& table : catalog_.All()) {
    const auto save = [&](HostedTable::SaveRows rows, const Ledger& ledger) {
      const std::string stem = StemOf(table->options().name);
      WriteAtomically(stem + kTableEnding, [&](ByteSink sink) {
        rows(sink);
        // No table may get ahead of the others' log. If that has failed, it is
        // these files that mend it.
        log_.Sync();
        // In this order, a crash between the two cannot make a repeated write
        // count twice.
        WriteLedger(stem + kLedgerEnding, ledger);
      });
    };
    saved.Update(Guarded([&] { table->SaveIfChanged(save, threads_); }));
  }
  Raise(saved);
}

void DataDirectory::Erase(HostedTable& table,
                          absl::FunctionRef<void()> forget) {
  absl::MutexLock lock(files_mutex_);
  // The drop must not get ahead of the other tables' writes.
  log_.Sync();
  const std::string& name = table.options().name;
  const absl::Status marked = StatusOf(
      [&] { WriteAtomically(MarkOf(name, table.id()), [](ByteSink) {}); });
  // A mark that is there, though perhaps not synced, drops it at the next
  // start.
  if (marked.ok() || TryStat(MarkOf(name, table.id()))) forget();
  Raise(marked);
  RemoveDropped(false);
}

void DataDirectory::Compact() {
  absl::MutexLock lock(files_mutex_);
  const absl::Status status = Guarded([&] {
    // First, since a new table may have the name of a dropped one.
    RemoveDropped(false);
    // No write has begun since such a failure, so the tables' files will hold
    // all.
    const bool has_failed = !log_.failure().ok();
    const int64_t next = log_.Roll();
    SaveChanged();
    log_.DropBefore(has_failed ? INT64_MAX : next);
    if (has_failed) log_.Recover();
    RemoveDropped(true);
  });
  log_.NoteCompaction(status);
  Raise(status);
}

Keeper::Keeper(const std::string& path, Periods periods, Catalog& catalog,
               const Threads& threads)
    : periods_(periods),
      catalog_(catalog),
      log_(path, periods.sync == absl::ZeroDuration()),
      directory_(path, catalog, log_, threads) {}

void Keeper::Start() {
  directory_.Open();
  compactor_ = std::thread(&Keeper::CompactUntilStopped, this);
  if (periods_.sync <= absl::ZeroDuration()) return;
  syncer_ = std::thread([this] {
    // Twice in a period, since a sync itself takes time.
    while (!TheClock().Sleep(periods_.sync / 2, stop_syncer_)) log_.Sync();
  });
}

void Keeper::StopThreads() {
  stop_syncer_.Cancel();
  stop_compactor_.Cancel();
  for (std::thread* thread : {&syncer_, &compactor_}) {
    if (thread->joinable()) thread->join();
  }
}

// Bounds the disk that the log takes, and the time to start after a crash.
bool Keeper::IsLogLarge() const {
  constexpr int64_t kLeastBytes = 256 << 20;
  int64_t bytes = kLeastBytes;
  if (log_.size() <= kLeastBytes) return false;
  for (const Catalog::Entry& table : catalog_.All()) {
    const pb::TableInfo info = table->Describe();  // Its bytes are in memory.
    bytes +=
        2 * std::max(info.bytes,
                     Rows::BytesFor(info.rows, table->options().RowBytes()));
  }
  return log_.size() > static_cast<uint64_t>(bytes);
}

void Keeper::CompactUntilStopped() {
  Clock& clock = TheClock();
  const absl::Duration look_every =
      std::min(periods_.save, absl::Milliseconds(100));
  absl::Time due = clock.Now() + periods_.save, retry = absl::InfinitePast();
  while (!clock.Sleep(look_every, stop_compactor_)) {
    const absl::Time start = clock.Now();
    if (start < due &&
        (start < retry || (log_.trouble().ok() && !IsLogLarge())))
      continue;
    const absl::Status status = StatusOf([&] { directory_.Compact(); });
    due = clock.Now() + periods_.save;
    if (status.ok()) continue;
    LOG(ERROR) << "The tables are still served, and will be saved later. "
               << status.message();
    retry = clock.Now() + absl::Seconds(1) + 4 * (clock.Now() - start);
  }
}

void Keeper::Finish() {
  StopThreads();
  directory_.Compact();
}

}  // namespace carls
