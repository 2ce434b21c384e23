// Lends TensorFlow's file systems, such as ram:// and gs://, to all kernels.

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "kernels/base/failure.h"
#include "kernels/format/sources.h"
#include "kernels/platform/file_system.h"
#include "tensorflow/core/platform/env.h"

namespace carls {
namespace {

class TensorFlowReadable final : public ReadableFile {
 public:
  TensorFlowReadable(const std::string& path, uint64_t size,
                     std::unique_ptr<tsl::RandomAccessFile> file)
      : ReadableFile(path, size), file_(std::move(file)) {}

 private:
  size_t ReadSome(uint64_t offset, absl::Span<char> out) const override {
    absl::string_view read;
    const absl::Status status = file_->Read(offset, read, out);
    if (!absl::IsOutOfRange(status)) Raise(status);
    if (read.data() != out.data())
      std::copy(read.begin(), read.end(), out.begin());
    return read.size();
  }

  const std::unique_ptr<tsl::RandomAccessFile> file_;
};

struct TensorFlowWritable final : WritableFile {
  void Write(absl::string_view bytes) override { Raise(file->Append(bytes)); }
  void Close() override { Raise(file->Close()); }

  std::unique_ptr<tsl::WritableFile> file;
};

class TensorFlowFiles final : public FileSystem {
  static tsl::Env& env() { return *tsl::Env::Default(); }

  std::unique_ptr<ByteSource> Open(const std::string& path) override {
    // A save may replace the file between learning its size and opening it.
    constexpr int kTries = 8;
    std::unique_ptr<tsl::RandomAccessFile> file;
    uint64_t size = 0, after = 1;
    for (int i = 0; i < kTries && after != size; ++i) {
      Raise(env().GetFileSize(path, &size));
      Raise(env().NewRandomAccessFile(path, &file));
      Raise(env().GetFileSize(path, &after));
    }
    return InPages(
        std::make_unique<TensorFlowReadable>(path, size, std::move(file)));
  }

  std::unique_ptr<WritableFile> Create(const std::string& path,
                                       std::optional<int>) override {
    auto writable = std::make_unique<TensorFlowWritable>();
    Raise(env().NewWritableFile(path, &writable->file));
    return writable;
  }

  FileInfo Stat(const std::string& path) override {
    // In ram://, Stat takes the start of any name for a directory.
    Raise(env().FileExists(path));
    tsl::FileStatistics found;
    Raise(env().Stat(path, &found));
    return FileInfo{!found.is_directory, found.is_directory,
                    static_cast<uint64_t>(found.length)};
  }

  std::vector<std::string> List(const std::string& path) override {
    std::vector<std::string> names;
    Raise(env().GetChildren(path, &names));
    return names;
  }

  void CreateDirectory(const std::string& path) override {
    // In ram://NAME, the file's name stands where a bucket's would.
    if (absl::EndsWith(path, "://")) return;
    Raise(
        env().RecursivelyCreateDir(std::string(absl::StripSuffix(path, "/"))));
  }

  void Rename(const std::string& from, const std::string& to) override {
    Raise(env().RenameFile(from, to));
  }

  void Remove(const std::string& path) override {
    Raise(env().DeleteFile(path));
  }
};

[[maybe_unused]] FileSystem* const kTensorFlowFiles = remote_file_system =
    new TensorFlowFiles;

}  // namespace
}  // namespace carls
