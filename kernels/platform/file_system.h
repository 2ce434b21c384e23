// All that the kernels ask of a disk. Everything here is safe to call from many
// threads, unless it says otherwise, and an error names its path.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/format/records.h"

namespace carls {

// The bytes that all files have read and written so far.
inline std::atomic<int64_t> file_traffic = 0;

// A file as it was when it was opened.
class ReadableFile : public ByteSource {
 public:
  using ByteSource::ByteSource;

  void Read(uint64_t offset, absl::Span<char> out) const final;

 private:
  // Returns how many bytes it has read. That is 0 only at the file's end.
  virtual size_t ReadSome(uint64_t offset, absl::Span<char> out) const = 0;
};

// For one thread at a time, but Sync may run beside Append and Flush.
class WritableFile {
 public:
  virtual ~WritableFile() = default;

  // Small pieces wait in memory for more, or for Flush.
  void Append(absl::string_view bytes);
  void Flush();
  // Returns once the disk has all that was flushed.
  virtual void Sync() {}
  // Comes after Flush, and reports what an earlier write could not.
  virtual void Close() {}

 private:
  virtual void Write(absl::string_view bytes) = 0;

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

  virtual std::unique_ptr<ByteSource> Open(const std::string& path) {
    FailUnsupported(path);
  }
  // An empty file, in place of any that is there.
  virtual std::unique_ptr<WritableFile> Create(
      const std::string& path, std::optional<int> /*permissions*/) {
    FailUnsupported(path);
  }
  // Creates the file if need be. Null if another owner, in any process, has it.
  virtual std::unique_ptr<FileLock> Lock(const std::string& path) {
    FailUnsupported(path);
  }

  // Of what a symbolic link leads to.
  virtual FileInfo Stat(const std::string& path) { FailUnsupported(path); }
  // Nothing, unless it is a symbolic link.
  virtual std::optional<std::string> ReadLink(const std::string&) { return {}; }
  // The names in a directory, in any order.
  virtual std::vector<std::string> List(const std::string& path) {
    FailUnsupported(path);
  }

  // It may be a NotFound if the directory above is missing.
  virtual void CreateDirectory(const std::string& path) {
    FailUnsupported(path);
  }
  virtual void Rename(const std::string& from, const std::string& /*to*/) {
    FailUnsupported(from);
  }
  virtual void Remove(const std::string& path) { FailUnsupported(path); }
  virtual void Truncate(const std::string& path, uint64_t /*size*/) {
    FailUnsupported(path);
  }
  // Returns once the disk has a file, or a directory's list of names.
  virtual void Sync(const std::string&) {}

 private:
  [[noreturn]] static void FailUnsupported(absl::string_view path);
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
