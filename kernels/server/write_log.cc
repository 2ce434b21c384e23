#include "kernels/server/write_log.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "kernels/io/files.h"
#include "kernels/io/guarded.h"
#include "kernels/platform/clock.h"

namespace carls {

class WriteLog::File {
 public:
  File(std::string directory, std::unique_ptr<WritableFile> file)
      : directory_(std::move(directory)), file_(std::move(file)) {}

  absl::Status Append(absl::string_view bytes) { return file_->Append(bytes); }
  // Hands an entry to the system, after which the file has `size` bytes.
  absl::Status Flush(int64_t size) {
    CARLS_RETURN_IF_ERROR(file_->Flush());
    written_ = size;
    return absl::OkStatus();
  }

  bool is_dirty() const { return synced_ < written_; }
  // How many bytes the disk is known to have.
  int64_t synced() const { return synced_; }

  // Safe to call beside the others. The system reports a failure only once.
  absl::Status Sync() {
    absl::MutexLock lock(sync_mutex_);
    if (!sync_result_.ok() || !is_dirty()) return sync_result_;
    const int64_t written = written_;
    CARLS_RETURN_IF_ERROR(sync_result_ = file_->Sync());
    // The first time, the disk has yet to learn the file's name.
    if (synced_.exchange(written) == 0)
      sync_result_ = FileSystemOf(directory_).Sync(directory_);
    return sync_result_;
  }

 private:
  const std::string directory_;
  const std::unique_ptr<WritableFile> file_;
  std::atomic<int64_t> written_ = 0, synced_ = 0;
  absl::Mutex sync_mutex_;
  absl::Status sync_result_ ABSL_GUARDED_BY(sync_mutex_);
};

void WriteLog::StartAt(int64_t next) {
  absl::MutexLock lock(append_mutex_);
  next_ = next;
}

absl::StatusOr<int64_t> WriteLog::Append(
    pb::LogEntry entry,
    absl::FunctionRef<absl::Status(int64_t, ByteSink)> save) {
  absl::MutexLock lock(append_mutex_);
  CARLS_RETURN_IF_ERROR(this->failure());
  const int64_t number = entry.ledger.position = next_;
  const absl::Status written = Guarded([&]() -> absl::Status {
    if (file_ == nullptr) {
      const std::string path = LogPath(directory_, number);
      // The log holds rows, which their owner may have made private elsewhere.
      CARLS_ASSIGN_OR_RETURN(auto file, FileSystemOf(path).Create(path, 0600));
      absl::MutexLock own(mutex_);
      file_ = std::make_shared<File>(directory_, std::move(file));
    }
    entry.synced = file_->synced();
    CARLS_RETURN_IF_ERROR(WriteEntry(
        entry, [&](ByteSink sink) { return save(number, sink); }, size_,
        [&](absl::string_view bytes) {
          size_ += bytes.size();
          return file_->Append(bytes);
        }));
    return file_->Flush(size_);
  });
  if (written.ok()) return next_++;
  Fail(written);
  return failure();
}

absl::Status WriteLog::Sync() {
  absl::ReleasableMutexLock briefly(mutex_);
  const std::shared_ptr<File> file = file_;
  briefly.Release();
  if (file == nullptr) return failure();
  const bool had_news = file->is_dirty();
  Fail(file->Sync());
  absl::MutexLock lock(mutex_);
  if (had_news && failure_.ok()) last_synced_ = TheClock().Now();
  return failure_;
}

std::optional<absl::Time> WriteLog::last_synced() const {
  absl::ReaderMutexLock lock(mutex_);
  return last_synced_;
}

int64_t WriteLog::Roll() {
  // A file is whole before the next begins. Writers wait only for the last
  // bytes.
  Sync().IgnoreError();
  absl::MutexLock lock(append_mutex_);
  Sync().IgnoreError();
  absl::MutexLock own(mutex_);
  file_ = nullptr;
  size_ = 0;
  return next_;
}

absl::Status WriteLog::DropBefore(int64_t number) {
  CARLS_ASSIGN_OR_RETURN(const auto paths, ListLog(directory_));
  // The oldest first, so that a crash leaves no gap.
  for (const auto& [first, path] : paths) {
    if (first >= number) break;
    CARLS_RETURN_IF_ERROR(RemoveLastingly(path));
  }
  return absl::OkStatus();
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

void WriteLog::Fail(const absl::Status& cause) {
  if (cause.ok()) return;
  // Not the cause's own code: a client would take some for an outage, and
  // retry.
  const bool is_full =
      absl::IsResourceExhausted(cause) || absl::IsOutOfRange(cause);
  absl::MutexLock lock(mutex_);
  failure_.Update(absl::Status(
      is_full ? absl::StatusCode::kResourceExhausted
              : absl::StatusCode::kInternal,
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
