#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "kernels/format/records.h"
#include "kernels/server/log_files.h"

namespace carls {

// Appends the writes of all of a server's tables to one series of files, so
// that whatever a crash leaves of it is one instant. After a failure it takes
// nothing more until Recover, since the disk may have dropped earlier bytes
// too. Safe to call from many threads.
class WriteLog {
 public:
  WriteLog(std::string directory, bool sync_each)
      : directory_(std::move(directory)), sync_each_(sync_each) {}

  // Before the first entry, which gets this number.
  void StartAt(int64_t next);

  // Numbers the entry, and returns once the system has it. A replay may find it
  // from then on, whatever fails later. save(number, sink) writes its rows.
  int64_t Append(pb::LogEntry entry,
                 absl::FunctionRef<void(int64_t, ByteSink)> save);
  // Returns once the disk has all entries so far, or `failure` says why not.
  void Sync();
  // Comes between an entry and its reply.
  void Confirm() {
    if (sync_each_) Sync();
    Raise(failure());
  }
  // When an entry last reached the disk, if one has.
  std::optional<absl::Time> last_synced() const;

  // Ends the current file, and returns the next entry's number.
  int64_t Roll();
  // Removes the files before the one that starts with this entry.
  void DropBefore(int64_t number);
  // Once all tables are saved and all files dropped: takes entries again.
  void Recover();
  // Of the current file.
  uint64_t size() const { return size_; }

  // Why it takes no entries, or OK.
  absl::Status failure() const;
  // The same, or else why the log cannot be compacted.
  absl::Status trouble() const;
  // Unless it is OK or there is one already, this becomes the failure.
  void NoteResult(const absl::Status& cause);
  void NoteCompaction(const absl::Status& result);
  // Tells `report` whether there is no trouble, now and at each change. It may
  // be null.
  void ReportHealthTo(std::function<void(bool)> report);

 private:
  struct File;

  void ReportHealth() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string directory_;
  const bool sync_each_;

  absl::Mutex append_mutex_;
  int64_t next_ ABSL_GUARDED_BY(append_mutex_) = 1;
  std::atomic<uint64_t> size_ = 0;

  mutable absl::Mutex mutex_ ABSL_ACQUIRED_AFTER(append_mutex_);
  // Written under both locks. Null until there is an entry for it.
  std::shared_ptr<File> file_;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  absl::Status compaction_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Time> last_synced_ ABSL_GUARDED_BY(mutex_);
  std::function<void(bool)> report_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace carls
