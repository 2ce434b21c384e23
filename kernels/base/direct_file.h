#pragma once

#include <unistd.h>
#include <memory>
#include <string>

#include "absl/types/span.h"

namespace carls {

// A local file of working data, which bypasses the system's page cache where
// its file system can. Offsets, sizes and addresses are multiples of kBlock.
// Safe to call from many threads.
class DirectFile {
 public:
  static constexpr size_t kBlock = 4096;
  using Bytes = std::shared_ptr<char[]>;
  static Bytes Allocate(size_t bytes);

  // Makes the directory, and removes the files that ended processes have left.
  static void Tidy(const std::string& directory);
  // An empty file of a new name, which goes with this object.
  static std::shared_ptr<DirectFile> Create(const std::string& directory);
  // A file that was kept, or null if there is none of this size.
  static std::shared_ptr<DirectFile> Open(const std::string& path,
                                          uint64_t size);
  ~DirectFile();

  const std::string& path() const { return path_; }
  // False in a forked child, which must leave its parent's files alone.
  bool is_own() const { return owner_ == getpid(); }
  // Whether a child may have it open.
  bool is_forked() const { return forks_before_ != Forks(); }

  struct Read {
    const DirectFile* file;
    uint64_t offset;
    absl::Span<char> out;
  };
  static constexpr size_t kMostReads = 256;
  // All are under way at once, which a disk serves several times as fast.
  static void ReadAll(absl::Span<const Read> reads);
  void Write(uint64_t offset, absl::Span<const char> bytes);

  // Has it outlast this object, in place of all files that are named alike but
  // for their last extension.
  void KeepAs(const std::string& path);
  // DataLoss. A file that was kept goes, so that the next start makes it anew.
  [[noreturn]] void Reject(const std::string& how) const;

 private:
  DirectFile(std::string path, int file, pid_t owner);
  static int Forks();

  std::string path_;
  const int file_;
  const int forks_before_ = Forks();
  pid_t owner_;  // 0 once it is kept.
};

}  // namespace carls
