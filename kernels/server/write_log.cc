#include "kernels/server/write_log.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/io/files.h"
#include "kernels/platform/clock.h"
#include "kernels/platform/guarded.h"

namespace carls {

class WriteLog::File {
 public:
  File(std::string directory, std::unique_ptr<WritableFile> file)
      : directory_(std::move(directory)), file_(std::move(file)) {}

  void Append(absl::string_view bytes) { file_->Append(bytes); }
  // Hands an entry to the system, after which the file has `size` bytes.
  void Flush(int64_t size) {
    file_->Flush();
    written_ = size;
  }

  bool is_dirty() const { return synced_ < written_; }
  // How many bytes the disk is known to have.
  int64_t synced() const { return synced_; }

  // Safe to call beside the others. The system reports a failure only once.
  absl::Status Sync() {
    absl::MutexLock lock(sync_mutex_);
    if (!sync_result_.ok() || !is_dirty()) return sync_result_;
    sync_result_ = StatusOf([&] {
      const int64_t written = written_;
      file_->Sync();
      // The first time, the disk has yet to learn the file's name.
      if (synced_.exchange(written) == 0)
        FileSystemOf(directory_).Sync(directory_);
    });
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

int64_t WriteLog::Append(pb::LogEntry entry,
                         absl::FunctionRef<void(int64_t, ByteSink)> save) {
  absl::MutexLock lock(append_mutex_);
  Raise(failure());
  const int64_t number = entry.ledger.position = next_;
  const absl::Status written = Guarded([&] {
    if (file_ == nullptr) {
      const std::string path = LogPath(directory_, number);
      // The log holds rows, which their owner may have made private elsewhere.
      auto file = FileSystemOf(path).Create(path, 0600);
      absl::MutexLock own(mutex_);
      file_ = std::make_shared<File>(directory_, std::move(file));
    }
    entry.synced = file_->synced();
    WriteEntry(
        entry, [&](ByteSink sink) { save(number, sink); }, size_,
        [&](absl::string_view bytes) {
          size_ += bytes.size();
          file_->Append(bytes);
        });
    file_->Flush(size_);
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
  const bool had_news = file->is_dirty();
  NoteResult(file->Sync());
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
