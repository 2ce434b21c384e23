// All that the kernels ask of a disk. Everything here is safe to call from many
// threads, unless it says otherwise, and an error names its path.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/format/records.h"

namespace carls {

// The bytes that all files have read and written so far.
inline std::atomic<int64_t> file_traffic = 0;

// A file as it was when it was opened.
class ReadableFile : public ByteSource {
 public:
  using ByteSource::ByteSource;

  absl::Status Read(uint64_t offset, absl::Span<char> out) const final;

 private:
  // Returns how many bytes it has read. That is 0 only at the file's end.
  virtual absl::StatusOr<size_t> ReadSome(uint64_t offset,
                                          absl::Span<char> out) const = 0;
};

// For one thread at a time, but Sync may run beside Append and Flush.
class WritableFile {
 public:
  virtual ~WritableFile() = default;

  // Small pieces wait in memory for more, or for Flush.
  absl::Status Append(absl::string_view bytes);
  absl::Status Flush();
  // Returns once the disk has all that was flushed.
  virtual absl::Status Sync() { return absl::OkStatus(); }
  // Comes after Flush, and reports what an earlier write could not.
  virtual absl::Status Close() { return absl::OkStatus(); }

 private:
  virtual absl::Status Write(absl::string_view bytes) = 0;

  std::string waiting_;
};

// It ends with this object or its process, whatever children that has forked.
class FileLock {
 public:
  virtual ~FileLock() = default;
};

struct FileInfo {
  bool is_file;  // A device or a pipe is neither.
  bool is_directory;
  uint64_t size = 0;
  int permissions = 0;
};

// This class itself has no files, and refuses a path by naming its scheme.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  virtual absl::StatusOr<std::unique_ptr<ByteSource>> Open(
      const std::string& path) {
    return Refusal(path);
  }
  // An empty file, in place of any that is there.
  virtual absl::StatusOr<std::unique_ptr<WritableFile>> Create(
      const std::string& path, std::optional<int> /*permissions*/) {
    return Refusal(path);
  }
  // Creates the file if need be. Null if another owner, in any process, has it.
  virtual absl::StatusOr<std::unique_ptr<FileLock>> Lock(
      const std::string& path) {
    return Refusal(path);
  }

  // Of what a symbolic link leads to.
  virtual absl::StatusOr<FileInfo> Stat(const std::string& path) {
    return Refusal(path);
  }
  // Nothing, unless it is a symbolic link.
  virtual std::optional<std::string> ReadLink(const std::string&) { return {}; }
  // The names in a directory, in any order.
  virtual absl::StatusOr<std::vector<std::string>> List(
      const std::string& path) {
    return Refusal(path);
  }

  // It may be a NotFound if the directory above is missing.
  virtual absl::Status CreateDirectory(const std::string& path) {
    return Refusal(path);
  }
  virtual absl::Status Rename(const std::string& from,
                              const std::string& /*to*/) {
    return Refusal(from);
  }
  virtual absl::Status Remove(const std::string& path) { return Refusal(path); }
  virtual absl::Status Truncate(const std::string& path, uint64_t /*size*/) {
    return Refusal(path);
  }
  // Returns once the disk has a file, or a directory's list of names.
  virtual absl::Status Sync(const std::string&) { return absl::OkStatus(); }

 private:
  static absl::Status Refusal(absl::string_view path);
};

// The path for the system's own calls, if it is plain or starts with file://.
std::optional<std::string> LocalPath(absl::string_view path);

// Unless they are null, these serve local paths in place of POSIX, and the
// paths of all other schemes.
inline std::atomic<FileSystem*> substitute_file_system = nullptr;
inline std::atomic<FileSystem*> remote_file_system = nullptr;

FileSystem& FileSystemOf(absl::string_view path);
FileSystem& PosixFileSystem();

}  // namespace carls
