#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <cerrno>
#include <filesystem>
#include <mutex>
#include <set>

#include "absl/base/no_destructor.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/failure.h"
#include "kernels/platform/file_system.h"

namespace carls {
namespace {

[[noreturn]] void FailAt(absl::string_view action, absl::string_view path,
                         int error = errno) {
  throw Failure(
      absl::ErrnoToStatus(error, absl::StrCat("Cannot ", action, " ", path)));
}

// Of a system call that has just returned `result`.
void CheckCall(int64_t result, absl::string_view action,
               absl::string_view path) {
  if (result < 0) FailAt(action, path);
}

int OpenLocal(const std::string& path, int flags, int permissions = 0666) {
  return open(LocalPath(path)->c_str(), flags | O_CLOEXEC, permissions);
}

class PosixReadable final : public ReadableFile {
 public:
  PosixReadable(const std::string& path, uint64_t size, int file)
      : ReadableFile(path, size), file_(file) {}
  ~PosixReadable() override { close(file_); }

 private:
  size_t ReadSome(uint64_t offset, absl::Span<char> out) const override {
    const ssize_t count =
        TEMP_FAILURE_RETRY(pread(file_, out.data(), out.size(), offset));
    CheckCall(count, "read", name());
    return count;
  }

  const int file_;
};

class PosixWritable final : public WritableFile {
 public:
  PosixWritable(const std::string& path, int file) : path_(path), file_(file) {}
  ~PosixWritable() override {
    if (file_ >= 0) close(file_);
  }

  void Sync() override { CheckCall(fdatasync(file_), "sync", path_); }
  void Close() override {
    CheckCall(close(std::exchange(file_, -1)), "write", path_);
  }

 private:
  void Write(absl::string_view bytes) override {
    while (!bytes.empty()) {
      const ssize_t count =
          TEMP_FAILURE_RETRY(write(file_, bytes.data(), bytes.size()));
      CheckCall(count, "write", path_);
      bytes.remove_prefix(count);
    }
  }

  const std::string path_;
  int file_;
};

// A flock lasts while any process has its file open, so a child closes these.
struct LockFiles {
  std::mutex mutex;
  std::set<int*> open;
};

LockFiles& TheLockFiles() {
  static LockFiles* const files = new LockFiles;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { files->mutex.lock(); }, [] { files->mutex.unlock(); },
                     [] {
                       for (int* file : files->open)
                         close(std::exchange(*file, -1));
                       files->mutex.unlock();
                     });
  return *files;
}

struct PosixLock final : FileLock {
  ~PosixLock() override {
    const std::lock_guard no_fork(TheLockFiles().mutex);
    TheLockFiles().open.erase(&file);
    if (file < 0) return;
    flock(file, LOCK_UN);  // A new child may have yet to close its copy.
    close(file);
  }

  int file = -1;
};

class Posix final : public FileSystem {
  std::unique_ptr<ByteSource> Open(const std::string& path) override {
    const int file = OpenLocal(path, O_RDONLY);
    CheckCall(file, "open", path);
    absl::Cleanup closer = [file] { close(file); };
    struct stat found;
    CheckCall(fstat(file, &found), "open", path);
    auto readable = std::make_unique<PosixReadable>(path, found.st_size, file);
    std::move(closer).Cancel();
    return readable;
  }

  std::unique_ptr<WritableFile> Create(
      const std::string& path, std::optional<int> permissions) override {
    const int file = OpenLocal(path, O_WRONLY | O_CREAT | O_TRUNC,
                               permissions.value_or(0666));
    CheckCall(file, "create", path);
    if (permissions) fchmod(file, *permissions);  // Whatever the umask is.
    return std::make_unique<PosixWritable>(path, file);
  }

  std::unique_ptr<FileLock> Lock(const std::string& path) override {
    auto lock = std::make_unique<PosixLock>();
    const std::lock_guard no_fork(TheLockFiles().mutex);
    TheLockFiles().open.insert(&lock->file);
    lock->file = OpenLocal(path, O_RDWR | O_CREAT);
    if (lock->file >= 0 && flock(lock->file, LOCK_EX | LOCK_NB) == 0)
      return lock;
    if (errno == EWOULDBLOCK) return nullptr;
    FailAt("lock", path);
  }

  FileInfo Stat(const std::string& path) override {
    struct stat found;
    CheckCall(stat(LocalPath(path)->c_str(), &found), "find", path);
    return FileInfo{S_ISREG(found.st_mode), S_ISDIR(found.st_mode),
                    static_cast<uint64_t>(found.st_size),
                    static_cast<int>(found.st_mode & 0777)};
  }

  std::optional<std::string> ReadLink(const std::string& path) override {
    std::error_code error;
    std::string target = std::filesystem::read_symlink(*LocalPath(path), error);
    return error ? std::nullopt : std::optional(std::move(target));
  }

  std::vector<std::string> List(const std::string& path) override {
    std::vector<std::string> names;
    std::error_code error;
    for (std::filesystem::directory_iterator entry(*LocalPath(path), error),
         end;
         !error && entry != end; entry.increment(error))
      names.push_back(entry->path().filename());
    if (error) FailAt("list", path, error.value());
    return names;
  }

  void CreateDirectory(const std::string& path) override {
    CheckCall(mkdir(LocalPath(path)->c_str(), 0755), "create", path);
  }

  void Rename(const std::string& from, const std::string& to) override {
    CheckCall(rename(LocalPath(from)->c_str(), LocalPath(to)->c_str()),
              "rename", from);
  }

  void Remove(const std::string& path) override {
    CheckCall(unlink(LocalPath(path)->c_str()), "remove", path);
  }

  void Truncate(const std::string& path, uint64_t size) override {
    CheckCall(truncate(LocalPath(path)->c_str(), size), "shorten", path);
  }

  void Sync(const std::string& path) override {
    const int file = OpenLocal(path, O_RDONLY);
    CheckCall(file, "sync", path);
    const absl::Cleanup closer = [file] { close(file); };
    // EINVAL: this file system has nothing to sync.
    if (fsync(file) < 0 && errno != EINVAL) FailAt("sync", path);
  }
};

}  // namespace

FileSystem& PosixFileSystem() {
  static absl::NoDestructor<Posix> posix;
  return *posix;
}

}  // namespace carls
