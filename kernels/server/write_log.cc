#include "kernels/server/write_log.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/io/files.h"
#include "kernels/platform/clock.h"
#include "kernels/platform/guarded.h"

namespace carls {

struct WriteLog::File {
  // Safe to call beside a write. The system reports a failure only once.
  absl::Status Sync(const std::string& directory) {
    absl::MutexLock lock(sync_mutex);
    const int64_t size = written;
    if (!sync_result.ok() || synced == size) return sync_result;
    sync_result = StatusOf([&] {
      out->Sync();
      // The first time, the disk has yet to learn the file's name.
      if (synced.exchange(size) == 0) FileSystemOf(directory).Sync(directory);
    });
    return sync_result;
  }

  std::unique_ptr<WritableFile> out;
  // How many bytes the system has, and how many the disk is known to have.
  std::atomic<int64_t> written = 0, synced = 0;
  absl::Mutex sync_mutex;
  absl::Status sync_result ABSL_GUARDED_BY(sync_mutex);
};

void WriteLog::StartAt(int64_t next) {
  absl::MutexLock lock(append_mutex_);
  next_ = next;
}

int64_t WriteLog::Append(pb::LogEntry entry,
                         absl::FunctionRef<void(int64_t, ByteSink)> save) {
  absl::MutexLock lock(append_mutex_);
  Raise(failure());
  const int64_t number = entry.ledger.position = next_;
  const absl::Status written = Guarded([&] {
    if (file_ == nullptr) {
      const std::string path = LogPath(directory_, number);
      const auto file = std::make_shared<File>();
      // The log holds rows, which their owner may have made private elsewhere.
      file->out = FileSystemOf(path).Create(path, 0600);
      absl::MutexLock own(mutex_);
      file_ = file;
    }
    entry.synced = file_->synced;
    WriteEntry(
        entry, [&](ByteSink sink) { save(number, sink); }, size_,
        [&](absl::string_view bytes) {
          size_ += bytes.size();
          file_->out->Append(bytes);
        });
    file_->out->Flush();
    file_->written = size_;
  });
  if (written.ok()) return next_++;
  NoteResult(written);
  throw Failure(failure());
}

void WriteLog::Sync() {
  absl::ReleasableMutexLock briefly(mutex_);
  const std::shared_ptr<File> file = file_;
  briefly.Release();
  if (file == nullptr) return;
  const bool had_news = file->synced < file->written;
  NoteResult(file->Sync(directory_));
  absl::MutexLock lock(mutex_);
  if (had_news && failure_.ok()) last_synced_ = TheClock().Now();
}

std::optional<absl::Time> WriteLog::last_synced() const {
  absl::ReaderMutexLock lock(mutex_);
  return last_synced_;
}

int64_t WriteLog::Roll() {
  // A file is whole before the next begins. Writers wait only for the last
  // bytes.
  Sync();
  absl::MutexLock lock(append_mutex_);
  Sync();
  absl::MutexLock own(mutex_);
  file_ = nullptr;
  size_ = 0;
  return next_;
}

void WriteLog::DropBefore(int64_t number) {
  // The oldest first, so that a crash leaves no gap.
  for (const auto& [first, path] : ListLog(directory_)) {
    if (first >= number) break;
    RemoveLastingly(path);
  }
}

void WriteLog::Recover() {
  absl::MutexLock lock(mutex_);
  failure_ = absl::OkStatus();
  ReportHealth();
}

absl::Status WriteLog::failure() const {
  absl::ReaderMutexLock lock(mutex_);
  return failure_;
}

void WriteLog::NoteResult(const absl::Status& cause) {
  if (cause.ok()) return;
  // Not the cause's own code: a client would take some for an outage, and
  // retry.
  const bool is_full =
      absl::IsResourceExhausted(cause) || absl::IsOutOfRange(cause);
  absl::MutexLock lock(mutex_);
  failure_.Update(absl::Status(
      is_full ? Code::kResourceExhausted : Code::kInternal,
      absl::StrCat("The server takes no writes until its disk works again. ",
                   cause.message())));
  ReportHealth();
}

absl::Status WriteLog::trouble() const {
  absl::ReaderMutexLock lock(mutex_);
  return failure_.ok() ? compaction_ : failure_;
}

void WriteLog::NoteCompaction(const absl::Status& result) {
  absl::MutexLock lock(mutex_);
  compaction_ = result;
  ReportHealth();
}

void WriteLog::ReportHealthTo(std::function<void(bool)> report) {
  absl::MutexLock lock(mutex_);
  report_ = std::move(report);
  ReportHealth();
}

void WriteLog::ReportHealth() {
  if (report_) report_(failure_.ok() && compaction_.ok());
}

}  // namespace carls
