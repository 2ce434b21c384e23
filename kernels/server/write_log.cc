#include "kernels/server/write_log.h"

#include <fcntl.h>
#include <unistd.h>
#include <cerrno>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "kernels/base/status.h"
#include "kernels/io/files.h"
#include "kernels/io/guarded.h"

namespace carls {
namespace {

absl::Status DiskError(absl::string_view action, absl::string_view path) {
  const int number = errno;
  return absl::ErrnoToStatus(number,
                             absl::StrCat("Could not ", action, " ", path));
}

}  // namespace

class WriteLog::File {
 public:
  File(std::string path, int descriptor)
      : path_(std::move(path)), descriptor_(descriptor) {}
  ~File() { close(descriptor_); }

  // Small pieces wait for a large one, or for Flush.
  absl::Status Write(absl::string_view bytes) {
    constexpr size_t kWorthWriting = 64 << 10;
    if (bytes.size() < kWorthWriting) {
      waiting_.append(bytes);
      return absl::OkStatus();
    }
    CARLS_RETURN_IF_ERROR(Flush());
    return WriteNow(bytes);
  }
  absl::Status Flush() { return WriteNow(std::exchange(waiting_, {})); }

  bool is_dirty() const { return dirty_; }
  // How many bytes the disk is known to have.
  int64_t synced() const { return synced_; }

  // Safe to call beside Write. The system reports a failure only once.
  absl::Status Sync() {
    absl::MutexLock lock(sync_mutex_);
    if (!sync_result_.ok() || !dirty_.exchange(false)) return sync_result_;
    const int64_t written = written_;
    if (fdatasync(descriptor_) != 0)
      return sync_result_ = DiskError("sync", path_);
    synced_ = written;
    if (!std::exchange(is_listed_, true))
      sync_result_ = SyncLocal(Beside(path_, "."));
    return sync_result_;
  }

 private:
  absl::Status WriteNow(absl::string_view bytes) {
    while (!bytes.empty()) {
      const ssize_t count = write(descriptor_, bytes.data(), bytes.size());
      if (count < 0 && errno != EINTR) return DiskError("write", path_);
      bytes.remove_prefix(std::max<ssize_t>(count, 0));
      written_ += std::max<ssize_t>(count, 0);
      dirty_ = true;
    }
    return absl::OkStatus();
  }

  const std::string path_;
  const int descriptor_;
  std::string waiting_;
  std::atomic<bool> dirty_ = false;
  std::atomic<int64_t> written_ = 0, synced_ = 0;
  absl::Mutex sync_mutex_;
  bool is_listed_ = false;
  absl::Status sync_result_;
};

void WriteLog::StartAt(int64_t next) {
  absl::MutexLock lock(append_mutex_);
  next_ = next;
}

absl::StatusOr<int64_t> WriteLog::Append(
    LogEntry entry, absl::FunctionRef<absl::Status(int64_t, ByteSink)> save) {
  absl::ReleasableMutexLock lock(append_mutex_);
  CARLS_RETURN_IF_ERROR(this->failure());
  const int64_t number = entry.ledger.position = next_;
  Fail(Guarded([&] {
    if (file_ == nullptr) {
      const std::string path = LogPath(directory_, number);
      // The log holds rows, which their owner may have made private elsewhere.
      const int descriptor =
          open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
      if (descriptor < 0) return DiskError("create", path);
      absl::MutexLock own(mutex_);
      file_ = std::make_shared<File>(path, descriptor);
    }
    entry.synced = file_->synced();
    CARLS_RETURN_IF_ERROR(WriteEntry(
        entry, [&](ByteSink sink) { return save(number, sink); }, size_,
        [&](absl::string_view bytes) {
          size_ += bytes.size();
          return file_->Write(bytes);
        }));
    return file_->Flush();
  }));
  CARLS_RETURN_IF_ERROR(this->failure());
  ++next_;
  const std::shared_ptr<File> file = file_;
  lock.Release();
  if (sync_each_) CARLS_RETURN_IF_ERROR(Sync(file));
  return number;
}

absl::Status WriteLog::Sync(const std::shared_ptr<File>& file) {
  if (file == nullptr) return failure();
  const bool had_news = file->is_dirty();
  Fail(file->Sync());
  absl::MutexLock lock(mutex_);
  if (had_news && failure_.ok()) last_synced_ = absl::Now();
  return failure_;
}

std::optional<absl::Time> WriteLog::last_synced() const {
  absl::ReaderMutexLock lock(mutex_);
  return last_synced_;
}

absl::Status WriteLog::Sync() {
  absl::ReleasableMutexLock lock(mutex_);
  const std::shared_ptr<File> file = file_;
  lock.Release();
  return Sync(file);
}

int64_t WriteLog::Roll() {
  // A file is whole before the next begins. Writers wait only for the last
  // bytes.
  Sync().IgnoreError();
  absl::MutexLock lock(append_mutex_);
  Sync(file_).IgnoreError();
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
    if (unlink(path.c_str()) != 0) return DiskError("remove", path);
    CARLS_RETURN_IF_ERROR(SyncLocal(directory_));
  }
  return absl::OkStatus();
}

void WriteLog::Recover() {
  absl::ReleasableMutexLock lock(mutex_);
  failure_ = absl::OkStatus();
  lock.Release();
  on_news_();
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
  absl::ReleasableMutexLock lock(mutex_);
  failure_.Update(absl::Status(
      is_full ? absl::StatusCode::kResourceExhausted
              : absl::StatusCode::kInternal,
      absl::StrCat("The server takes no writes until its disk works again. ",
                   cause.message())));
  lock.Release();
  on_news_();
}

absl::Status WriteLog::trouble() const {
  absl::ReaderMutexLock lock(mutex_);
  return failure_.ok() ? compaction_ : failure_;
}

void WriteLog::NoteCompaction(const absl::Status& result) {
  absl::ReleasableMutexLock lock(mutex_);
  compaction_ = result;
  lock.Release();
  on_news_();
}

}  // namespace carls
