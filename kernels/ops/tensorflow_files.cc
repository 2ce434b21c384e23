// Lends TensorFlow's file systems, such as ram:// and gs://, to all kernels.

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "kernels/base/status.h"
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
  absl::StatusOr<size_t> ReadSome(uint64_t offset,
                                  absl::Span<char> out) const override {
    absl::string_view read;
    const absl::Status status = file_->Read(offset, read, out);
    if (!status.ok() && !absl::IsOutOfRange(status)) return status;
    if (read.data() != out.data())
      std::copy(read.begin(), read.end(), out.begin());
    return read.size();
  }

  const std::unique_ptr<tsl::RandomAccessFile> file_;
};

struct TensorFlowWritable final : WritableFile {
  absl::Status Write(absl::string_view bytes) override {
    return file->Append(bytes);
  }
  absl::Status Close() override { return file->Close(); }

  std::unique_ptr<tsl::WritableFile> file;
};

class TensorFlowFiles final : public FileSystem {
  static tsl::Env& env() { return *tsl::Env::Default(); }

  absl::StatusOr<std::unique_ptr<ByteSource>> Open(
      const std::string& path) override {
    // A save may replace the file between learning its size and opening it.
    constexpr int kTries = 8;
    std::unique_ptr<tsl::RandomAccessFile> file;
    uint64_t size = 0, after = 1;
    for (int i = 0; i < kTries && after != size; ++i) {
      CARLS_RETURN_IF_ERROR(env().GetFileSize(path, &size));
      CARLS_RETURN_IF_ERROR(env().NewRandomAccessFile(path, &file));
      CARLS_RETURN_IF_ERROR(env().GetFileSize(path, &after));
    }
    return InPages(
        std::make_unique<TensorFlowReadable>(path, size, std::move(file)));
  }

  absl::StatusOr<std::unique_ptr<WritableFile>> Create(
      const std::string& path, std::optional<int>) override {
    auto writable = std::make_unique<TensorFlowWritable>();
    CARLS_RETURN_IF_ERROR(env().NewWritableFile(path, &writable->file));
    return writable;
  }

  absl::StatusOr<FileInfo> Stat(const std::string& path) override {
    // In ram://, Stat takes the start of any name for a directory.
    CARLS_RETURN_IF_ERROR(env().FileExists(path));
    tsl::FileStatistics found;
    CARLS_RETURN_IF_ERROR(env().Stat(path, &found));
    return FileInfo{!found.is_directory, found.is_directory,
                    static_cast<uint64_t>(found.length)};
  }

  absl::StatusOr<std::vector<std::string>> List(
      const std::string& path) override {
    std::vector<std::string> names;
    CARLS_RETURN_IF_ERROR(env().GetChildren(path, &names));
    return names;
  }

  absl::Status CreateDirectory(const std::string& path) override {
    // In ram://NAME, the file's name stands where a bucket's would.
    if (absl::EndsWith(path, "://")) return absl::OkStatus();
    return env().RecursivelyCreateDir(
        std::string(absl::StripSuffix(path, "/")));
  }

  absl::Status Rename(const std::string& from, const std::string& to) override {
    return env().RenameFile(from, to);
  }

  absl::Status Remove(const std::string& path) override {
    return env().DeleteFile(path);
  }
};

[[maybe_unused]] FileSystem* const kTensorFlowFiles = remote_file_system =
    new TensorFlowFiles;

}  // namespace
}  // namespace carls
