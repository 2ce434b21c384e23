#include "kernels/io/directory_lock.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <unistd.h>
#include <cerrno>
#include <mutex>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "kernels/io/files.h"

namespace carls {
namespace {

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

}  // namespace

absl::StatusOr<std::unique_ptr<DirectoryLock>> DirectoryLock::Take(
    const std::string& directory) {
  CARLS_RETURN_IF_ERROR(CreateDirectories(directory));
  const std::string path = directory + "/LOCK";
  std::unique_ptr<DirectoryLock> lock(new DirectoryLock);
  const std::lock_guard no_fork(TheLockFiles().mutex);
  TheLockFiles().open.insert(&lock->file_);
  lock->file_ = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (lock->file_ >= 0 && flock(lock->file_, LOCK_EX | LOCK_NB) == 0)
    return lock;
  const int error = errno;
  if (error == EWOULDBLOCK) return nullptr;
  return absl::ErrnoToStatus(error, absl::StrCat("Cannot lock ", path));
}

DirectoryLock::~DirectoryLock() {
  const std::lock_guard no_fork(TheLockFiles().mutex);
  TheLockFiles().open.erase(&file_);
  if (file_ < 0) return;
  flock(file_, LOCK_UN);  // A new child may have yet to close its copy.
  close(file_);
}

}  // namespace carls
