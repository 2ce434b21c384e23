#include "kernels/base/direct_file.h"

#include <fcntl.h>
#include <linux/aio_abi.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <atomic>
#include <filesystem>
#include <vector>

#include "kernels/base/failure.h"

namespace carls {
namespace {

namespace fs = std::filesystem;

constexpr absl::string_view kWorkingEnding = ".carls-rows";

void CheckDisk(bool succeeded, absl::string_view action, absl::string_view path,
               int error = errno) {
  if (!succeeded)
    Raise(absl::ErrnoToStatus(error, absl::StrCat(action, " ", path)));
}

// Ending a context takes the system many milliseconds, so they are used again.
std::atomic<aio_context_t> idle_contexts[64];

// Writes how many bytes each read has got. Those that it cannot make, as in a
// sandbox without these calls, keep their 0.
void ReadAtOnce(absl::Span<iocb*> reads, int64_t* counts) {
  aio_context_t context = 0;
  for (auto& idle : idle_contexts) {
    if ((context = idle.exchange(0))) break;
  }
  if (!context && syscall(SYS_io_setup, DirectFile::kMostReads, &context) < 0)
    return;
  int64_t open = syscall(SYS_io_submit, context, reads.size(), reads.data());
  for (io_event events[DirectFile::kMostReads]; open > 0;) {
    const int64_t ended = TEMP_FAILURE_RETRY(
        syscall(SYS_io_getevents, context, open, open, events, nullptr));
    for (int64_t i = 0; i < ended; ++i) counts[events[i].data] = events[i].res;
    open = ended < 0 ? -1 : open - ended;
  }
  for (auto& idle : idle_contexts) {
    if (aio_context_t none = 0;
        open == 0 && idle.compare_exchange_strong(none, context))
      return;
  }
  syscall(SYS_io_destroy, context);  // It waits for any read under way.
}

}  // namespace

DirectFile::Bytes DirectFile::Allocate(size_t bytes) {
  constexpr std::align_val_t kAligned{kBlock};
  return {static_cast<char*>(::operator new(bytes, kAligned)),
          [=](char* own) { ::operator delete(own, kAligned); }};
}

void DirectFile::Tidy(const std::string& directory) {
  std::error_code error;
  fs::create_directories(directory, error);
  CheckDisk(!error, "Cannot create", directory, error.value());
  for (fs::directory_iterator at(directory, error), end; !error && at != end;
       at.increment(error)) {
    if (at->path().extension() != kWorkingEnding) continue;
    const int file = open(at->path().c_str(), O_RDWR | O_CLOEXEC);
    if (flock(file, LOCK_EX | LOCK_NB) == 0) unlink(at->path().c_str());
    close(file);
  }
  Create(directory);
}

int DirectFile::Forks() {
  static std::atomic<int> forks = pthread_atfork([] { ++forks; }, {}, {});
  return forks;
}

DirectFile::DirectFile(std::string path, int file, pid_t owner)
    : path_(std::move(path)), file_(file), owner_(owner) {
  flock(file, LOCK_SH);
  fcntl(file, F_SETFL, O_DIRECT);
}

std::shared_ptr<DirectFile> DirectFile::Create(const std::string& directory) {
  std::string path = absl::StrCat(directory, "/XXXXXX", kWorkingEnding);
  const int file = mkostemps(path.data(), kWorkingEnding.size(), O_CLOEXEC);
  CheckDisk(file >= 0, "Cannot create a file in", directory);
  return std::shared_ptr<DirectFile>(new DirectFile(path, file, getpid()));
}

std::shared_ptr<DirectFile> DirectFile::Open(const std::string& path,
                                             uint64_t size) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return nullptr;
  const std::shared_ptr<DirectFile> found(new DirectFile(path, file, 0));
  return lseek(file, 0, SEEK_END) == static_cast<off_t>(size) ? found : nullptr;
}

DirectFile::~DirectFile() {
  if (is_own()) unlink(path_.c_str());
  close(file_);
}

void DirectFile::ReadAll(absl::Span<const Read> reads) {
  std::vector<iocb> blocks(reads.size());
  std::vector<iocb*> listed;
  for (const auto& [file, offset, out] : reads) {
    iocb& block = blocks[listed.size()];
    block.aio_data = listed.size();
    block.aio_lio_opcode = IOCB_CMD_PREAD;
    block.aio_fildes = file->file_;
    block.aio_buf = reinterpret_cast<uintptr_t>(out.data());
    block.aio_nbytes = out.size();
    block.aio_offset = offset;
    listed.push_back(&block);
  }
  std::vector<int64_t> counts(reads.size());
  if (reads.size() > 1) ReadAtOnce(absl::MakeSpan(listed), counts.data());
  for (size_t i = 0; i < reads.size(); ++i) {
    const auto& [file, offset, out] = reads[i];
    for (size_t done = std::max<int64_t>(counts[i], 0); done < out.size();) {
      const ssize_t count = TEMP_FAILURE_RETRY(
          pread(file->file_, &out[done], out.size() - done, offset + done));
      CheckDisk(count >= 0, "Cannot read", file->path_);
      if (count == 0) file->Reject("it is cut short");
      done += count;
    }
  }
}

void DirectFile::Write(uint64_t offset, absl::Span<const char> bytes) {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = TEMP_FAILURE_RETRY(
        pwrite(file_, &bytes[done], bytes.size() - done, offset + done));
    CheckDisk(count >= 0, "Cannot write", path_);
    done += count;
  }
}

void DirectFile::KeepAs(const std::string& path) {
  CheckDisk(fdatasync(file_) == 0, "Cannot sync", path_);
  std::error_code error;
  for (fs::directory_iterator at(fs::path(path).parent_path(), error), end;
       !error && at != end; at.increment(error)) {
    if (at->path().stem() == fs::path(path).stem()) unlink(at->path().c_str());
  }
  if (rename(path_.c_str(), path.c_str()) < 0) return;  // It still serves us.
  path_ = path;
  owner_ = 0;
}

void DirectFile::Reject(const std::string& how) const {
  if (owner_ == 0) unlink(path_.c_str());
  Fail(Code::kDataLoss, "The working file ", path_, " is damaged: ", how,
       ". Load the table again from a save or an archive.");
}

}  // namespace carls
