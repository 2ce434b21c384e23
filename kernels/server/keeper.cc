#include "kernels/server/keeper.h"

#include <algorithm>
#include <utility>

#include "absl/functional/bind_front.h"
#include "absl/log/log.h"
#include "kernels/base/status.h"
#include "kernels/io/guarded.h"
#include "kernels/platform/clock.h"

namespace carls {

Keeper::Keeper(const std::string& path, Periods periods, Catalog& catalog,
               const Threads& threads)
    : periods_(periods),
      catalog_(catalog),
      log_(path, periods.sync == absl::ZeroDuration(),
           [this] { ReportHealth(); }),
      directory_(path, catalog, log_, threads) {}

absl::Status Keeper::Start() {
  CARLS_RETURN_IF_ERROR(directory_.Open());
  catalog_.set_eraser(absl::bind_front(&Keeper::Erase, this));
  compactor_ = std::thread(&Keeper::CompactUntilStopped, this);
  if (periods_.sync > absl::ZeroDuration())
    syncer_ = std::thread(&Keeper::SyncUntilStopped, this);
  return absl::OkStatus();
}

void Keeper::StopThreads() {
  stop_syncer_.Cancel();
  stop_compactor_.Cancel();
  for (std::thread* thread : {&syncer_, &compactor_}) {
    if (thread->joinable()) thread->join();
  }
}

void Keeper::ReportHealthTo(std::function<void(bool)> report) {
  absl::MutexLock lock(report_mutex_);
  if ((report_ = std::move(report))) report_(log_.trouble().ok());
}

void Keeper::ReportHealth() {
  absl::MutexLock lock(report_mutex_);
  if (report_) report_(log_.trouble().ok());
}

// Twice in a period, since a sync itself takes time.
void Keeper::SyncUntilStopped() {
  while (!TheClock().Sleep(periods_.sync / 2, stop_syncer_))
    log_.Sync().IgnoreError();  // The log remembers it.
}

// Bounds the disk that the log takes, and the time to start after a crash.
bool Keeper::IsLogLarge() const {
  constexpr int64_t kLeastBytes = 256 << 20;
  int64_t bytes = kLeastBytes;
  if (log_.size() <= kLeastBytes) return false;
  for (const Catalog::Entry& table : catalog_.All())
    bytes += 2 * table->Describe().bytes;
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
    const absl::Status status = Compact();
    due = clock.Now() + periods_.save;
    if (status.ok()) continue;
    LOG(ERROR) << "The tables are still served, and will be saved later. "
               << status.message();
    retry = clock.Now() + absl::Seconds(1) + 4 * (clock.Now() - start);
  }
}

absl::Status Keeper::Erase(HostedTable& table,
                           absl::FunctionRef<void()> forget) {
  absl::MutexLock lock(files_mutex_);
  // The drop must not get ahead of the other tables' writes.
  log_.Sync().IgnoreError();
  const absl::Status marked = directory_.MarkDropped(table);
  // A mark that is there, though perhaps not synced, drops it at the next
  // start.
  if (marked.ok() ||
      directory_.IsDropped(table.options().name, table.id()).value_or(false))
    forget();
  CARLS_RETURN_IF_ERROR(marked);
  return directory_.RemoveDropped(false);
}

absl::Status Keeper::Compact() {
  absl::MutexLock lock(files_mutex_);
  const absl::Status status = Guarded([&] {
    // First, since a new table may have the name of a dropped one.
    CARLS_RETURN_IF_ERROR(directory_.RemoveDropped(false));
    // No write has begun since such a failure, so the tables' files will hold
    // all.
    const bool has_failed = !log_.failure().ok();
    const int64_t next = log_.Roll();
    CARLS_RETURN_IF_ERROR(directory_.SaveChanged());
    CARLS_RETURN_IF_ERROR(log_.DropBefore(has_failed ? INT64_MAX : next));
    if (has_failed) log_.Recover();
    return directory_.RemoveDropped(true);
  });
  log_.NoteCompaction(status);
  return status;
}

absl::Status Keeper::Finish() {
  StopThreads();
  return Compact();
}

}  // namespace carls
