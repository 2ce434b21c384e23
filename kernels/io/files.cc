#include "kernels/io/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <algorithm>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <random>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "kernels/format/paged_source.h"
#include "tensorflow/core/platform/env.h"
#include "tensorflow/core/platform/path.h"

namespace carls {
namespace {

namespace tf = tensorflow;

constexpr char kTemporaryStart[] = "carls-";
constexpr char kTemporaryEnd[] = ".tmp";

std::atomic<int64_t> traffic = 0;

absl::Status CheckPath(const std::string& path) {
  if (!path.empty() && path.find('\0') == std::string::npos)
    return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "path is \"", absl::CHexEscape(path), "\", but must name a file."));
}

// The path for the system's own calls, or nothing in another file system.
std::string LocalPath(absl::string_view uri) {
  absl::string_view scheme, host, path;
  tf::io::ParseURI(uri, &scheme, &host, &path);
  return scheme.empty() || scheme == "file" ? std::string(path) : "";
}

absl::Status WriteAndRename(const std::string& path,
                            absl::FunctionRef<absl::Status(ByteSink)> write) {
  tf::Env* env = tf::Env::Default();
  std::string directory(tf::io::Dirname(path));
  if (directory.empty()) directory = ".";
  // In ram://NAME, the file's name stands where a bucket's would.
  if (directory != path) CARLS_RETURN_IF_ERROR(CreateDirectories(directory));
  std::random_device random;
  const std::string temporary =
      Beside(path, absl::StrCat(kTemporaryStart, absl::Hex(random()),
                                absl::Hex(random()), kTemporaryEnd));
  absl::Cleanup remover = [&] { env->DeleteFile(temporary).IgnoreError(); };
  std::unique_ptr<tf::WritableFile> file;
  CARLS_RETURN_IF_ERROR(env->NewWritableFile(temporary, &file));
  // A file that its owner made private stays so.
  if (struct stat old;
      stat(LocalPath(path).c_str(), &old) == 0 && S_ISREG(old.st_mode)) {
    chmod(LocalPath(temporary).c_str(), (old.st_mode & 0777) | S_IRUSR);
  }
  CARLS_RETURN_IF_ERROR(write([&](absl::string_view bytes) {
    traffic += bytes.size();
    return file->Append(bytes);
  }));
  CARLS_RETURN_IF_ERROR(file->Close());
  CARLS_RETURN_IF_ERROR(SyncLocal(temporary));
  CARLS_RETURN_IF_ERROR(env->RenameFile(temporary, path));
  std::move(remover).Cancel();
  return SyncLocal(directory);
}

class FileSource : public ByteSource {
 public:
  FileSource(std::string path, uint64_t size,
             std::unique_ptr<tf::RandomAccessFile> file)
      : path_(std::move(path)), size_(size), file_(std::move(file)) {}

  std::string name() const override { return path_; }
  uint64_t size() const override { return size_; }

  absl::Status Read(uint64_t offset, absl::Span<char> out) const override {
    if (out.empty()) return absl::OkStatus();
    traffic += out.size();
    absl::string_view read;
    const absl::Status status = file_->Read(offset, read, out);
    if (!status.ok() && !absl::IsOutOfRange(status)) return status;
    if (read.size() != out.size())
      return Damaged("it was cut short while it was read");
    if (read.data() != out.data())
      std::copy(read.begin(), read.end(), out.begin());
    return absl::OkStatus();
  }

 private:
  const std::string path_;
  const uint64_t size_;
  const std::unique_ptr<tf::RandomAccessFile> file_;
};

class StringSource : public ByteSource {
 public:
  explicit StringSource(absl::string_view bytes) : bytes_(bytes) {}

  std::string name() const override { return ""; }
  uint64_t size() const override { return bytes_.size(); }
  absl::Status Read(uint64_t offset, absl::Span<char> out) const override {
    bytes_.copy(out.data(), out.size(), offset);
    return absl::OkStatus();
  }

 private:
  const absl::string_view bytes_;
};

class PartsSource : public ByteSource {
 public:
  PartsSource(std::vector<std::unique_ptr<ByteSource>> parts, std::string name)
      : parts_(std::move(parts)), name_(std::move(name)) {
    for (const auto& part : parts_)
      starts_.push_back(starts_.back() + part->size());
  }

  std::string name() const override { return name_; }
  uint64_t size() const override { return starts_.back(); }
  bool IsSequential() const override {
    return !parts_.empty() && parts_[0]->IsSequential();
  }

  absl::Status Read(uint64_t offset, absl::Span<char> out) const override {
    size_t part = std::upper_bound(starts_.begin(), starts_.end(), offset) -
                  starts_.begin() - 1;
    for (; !out.empty(); offset = starts_[++part]) {
      const size_t count =
          std::min<uint64_t>(out.size(), starts_[part + 1] - offset);
      CARLS_RETURN_IF_ERROR(
          parts_[part]->Read(offset - starts_[part], out.first(count)));
      out.remove_prefix(count);
    }
    return absl::OkStatus();
  }

 private:
  const std::vector<std::unique_ptr<ByteSource>> parts_;
  const std::string name_;
  std::vector<uint64_t> starts_ = {0};
};

}  // namespace

int64_t FileTraffic() { return traffic; }

// TensorFlow's own Sync leaves a local file in the system's cache.
absl::Status SyncLocal(absl::string_view uri) {
  const std::string path = LocalPath(uri);
  if (path.empty()) return absl::OkStatus();
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return absl::ErrnoToStatus(errno, path);
  const absl::Cleanup closer = [file] { close(file); };
  // EINVAL: this file system has nothing to sync.
  return fsync(file) == 0 || errno == EINVAL ? absl::OkStatus()
                                             : absl::ErrnoToStatus(errno, path);
}

absl::Status CreateDirectories(const std::string& uri) {
  std::vector<std::string> parents;
  std::error_code error;
  for (auto path = std::filesystem::absolute(LocalPath(uri), error);
       path.has_relative_path() && !std::filesystem::exists(path, error);)
    parents.push_back(path = path.parent_path());
  CARLS_RETURN_IF_ERROR(tf::Env::Default()->RecursivelyCreateDir(uri));
  for (const std::string& parent : parents) {
    // A directory may take new names from a user who cannot open it.
    const absl::Status synced = SyncLocal(parent);
    if (!absl::IsPermissionDenied(synced)) CARLS_RETURN_IF_ERROR(synced);
  }
  return absl::OkStatus();
}

std::string Beside(absl::string_view path, absl::string_view name) {
  return absl::StrCat(path.substr(0, path.rfind('/') + 1), name);
}

std::string NameOf(absl::string_view path) {
  return std::string(path.substr(path.rfind('/') + 1));
}

std::string FollowLinks(const std::string& path) {
  constexpr int kMostLinks = 40;
  std::filesystem::path local = LocalPath(path);
  std::error_code error;
  int links = 0;
  for (; links < kMostLinks && std::filesystem::is_symlink(local, error);
       ++links)
    local = local.parent_path() / std::filesystem::read_symlink(local, error);
  return links == 0 ? path : local.string();
}

absl::StatusOr<std::string> FileToReplace(const std::string& path) {
  CARLS_RETURN_IF_ERROR(CheckPath(path));
  const std::string target = FollowLinks(path);
  // Renaming onto a device or a pipe would put a file in its place.
  struct stat old;
  if (NameOf(target).empty() ||
      (lstat(LocalPath(target).c_str(), &old) == 0 && !S_ISREG(old.st_mode))) {
    return absl::FailedPreconditionError(
        absl::StrCat("Could not write ", path,
                     ": it is a directory, a device or a pipe, not a file."));
  }
  return target;
}

absl::Status WriteAtomically(const std::string& path,
                             absl::FunctionRef<absl::Status(ByteSink)> write) {
  CARLS_ASSIGN_OR_RETURN(const std::string target, FileToReplace(path));
  const absl::Status status = WriteAndRename(target, write);
  if (status.ok()) return status;
  return absl::Status(status.code(), absl::StrCat("Could not write ", path,
                                                  ": ", status.message()));
}

bool IsTemporaryFile(absl::string_view name) {
  return absl::StartsWith(name, kTemporaryStart) &&
         absl::EndsWith(name, kTemporaryEnd);
}

absl::StatusOr<std::unique_ptr<ByteSource>> OpenFile(const std::string& path) {
  CARLS_RETURN_IF_ERROR(CheckPath(path));
  tf::Env* env = tf::Env::Default();
  // A save may replace the file between learning its size and opening it.
  constexpr int kTries = 8;
  std::unique_ptr<tf::RandomAccessFile> file;
  uint64_t size = 0;
  for (int i = 0; i < kTries; ++i) {
    CARLS_RETURN_IF_ERROR(env->GetFileSize(path, &size));
    CARLS_RETURN_IF_ERROR(env->NewRandomAccessFile(path, &file));
    uint64_t after;
    CARLS_RETURN_IF_ERROR(env->GetFileSize(path, &after));
    if (after == size) break;
  }
  std::unique_ptr<ByteSource> source =
      std::make_unique<FileSource>(path, size, std::move(file));
  return LocalPath(path).empty() ? InPages(std::move(source))
                                 : std::move(source);
}

std::unique_ptr<ByteSource> Concatenate(
    std::vector<std::unique_ptr<ByteSource>> parts, std::string name) {
  return std::make_unique<PartsSource>(std::move(parts), std::move(name));
}

std::unique_ptr<ByteSource> OpenParts(absl::Span<const tf::tstring> parts,
                                      std::string name) {
  std::vector<std::unique_ptr<ByteSource>> sources;
  for (const tf::tstring& part : parts)
    sources.push_back(std::make_unique<StringSource>(part));
  return Concatenate(std::move(sources), std::move(name));
}

}  // namespace carls
