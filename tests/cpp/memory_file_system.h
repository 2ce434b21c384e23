#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/failure.h"
#include "kernels/platform/file_system.h"
#include "tests/cpp/status_of.h"

namespace carls::test {

// The bytes of each file, by its full path. A directory's ends in a slash.
using DiskImage = std::map<std::string, std::string>;

// Serves the process's local paths while it lives. It knows which names and
// bytes have been synced, and so what a crash of the machine may leave.
class MemoryFileSystem final : public FileSystem {
 public:
  MemoryFileSystem() {
    Load({});
    substitute_file_system = this;
  }
  ~MemoryFileSystem() override { substitute_file_system = nullptr; }

  // Runs before each call, such as "write" or "sync", and may fail it. A write
  // then leaves half of its bytes. A file whose sync fails never reaches the
  // disk, though later syncs succeed: Linux drops its pages, and says so once.
  std::function<absl::Status(absl::string_view call, const std::string& path)>
      before;

  // Replaces all files, while none is open. These count as synced.
  void Load(const DiskImage& image) {
    absl::MutexLock lock(mutex_);
    state_ = {};
    for (const auto& [path, bytes] : image)
      Add(Plain(path), {absl::EndsWith(path, "/"), bytes, bytes});
    Add("/", {true});
    state_.synced_names = state_.names;
  }

  // What a process finds now.
  DiskImage Image() {
    absl::MutexLock lock(mutex_);
    return ImageOf(state_.names, 1);
  }

  // What one may find after a crash. Of the names that were not synced, the
  // disk has none, any one or all; of such bytes, none, half or all.
  std::set<DiskImage> Crashes() {
    absl::MutexLock lock(mutex_);
    std::set<Names> choices = {state_.synced_names, state_.names};
    for (const auto& [path, file] : state_.names) {
      Names names = state_.synced_names;
      names[path] = file;
      choices.insert(names);
    }
    for (const auto& [path, file] : state_.synced_names) {
      Names names = state_.synced_names;
      if (!state_.names.count(path)) names.erase(path);
      choices.insert(names);
    }
    std::set<DiskImage> images;
    for (const Names& names : choices) {
      for (double share : {0.0, 0.5, 1.0}) images.insert(ImageOf(names, share));
    }
    return images;
  }

  // Runs `body` unwatched, and undoes what it did, as if its process had died.
  void Discard(absl::FunctionRef<void()> body) {
    const auto watcher = std::exchange(before, nullptr);
    absl::ReleasableMutexLock copying(mutex_);
    const State state = state_;
    copying.Release();
    body();
    before = watcher;
    absl::MutexLock lock(mutex_);
    state_ = state;
  }

  std::unique_ptr<ByteSource> Open(const std::string& path) override {
    Ask("open", path);
    absl::MutexLock lock(mutex_);
    const File* file = Find(path);
    return std::make_unique<Readable>(*this, path, file->bytes);
  }

  std::unique_ptr<WritableFile> Create(
      const std::string& path, std::optional<int> permissions) override {
    Ask("create", path);
    absl::MutexLock lock(mutex_);
    Find(Above(path));
    const size_t file = Add(Plain(path), {});
    state_.files[file].permissions = permissions.value_or(0644);
    return std::make_unique<Writable>(*this, path, file);
  }

  std::unique_ptr<FileLock> Lock(const std::string& path) override {
    Ask("lock", path);
    absl::MutexLock lock(mutex_);
    std::weak_ptr<bool>& owner = owners_[Plain(path)];
    if (!owner.expired()) return nullptr;
    auto held = std::make_unique<Held>();
    owner = held->token;
    return held;
  }

  FileInfo Stat(const std::string& path) override {
    Ask("stat", path);
    absl::MutexLock lock(mutex_);
    const File* file = Find(path);
    return FileInfo{!file->is_directory, file->is_directory, file->bytes.size(),
                    file->permissions};
  }

  std::vector<std::string> List(const std::string& path) override {
    Ask("list", path);
    absl::MutexLock lock(mutex_);
    Find(path);
    std::vector<std::string> names;
    for (const auto& [child, file] : Children(state_.names, path))
      names.push_back(child.substr(child.rfind('/') + 1));
    return names;
  }

  void CreateDirectory(const std::string& path) override {
    Ask("mkdir", path);
    absl::MutexLock lock(mutex_);
    if (state_.names.count(Plain(path))) Fail(Code::kAlreadyExists, path);
    Find(Above(path));
    Add(Plain(path), {true});
  }

  void Rename(const std::string& from, const std::string& to) override {
    Ask("rename", to);
    absl::MutexLock lock(mutex_);
    Find(from);
    state_.names[Plain(to)] = state_.names.extract(Plain(from)).mapped();
  }

  void Remove(const std::string& path) override {
    Ask("remove", path);
    absl::MutexLock lock(mutex_);
    Find(path);
    state_.names.erase(Plain(path));
  }

  void Truncate(const std::string& path, uint64_t size) override {
    Ask("truncate", path);
    absl::MutexLock lock(mutex_);
    File* const file = Find(path);
    file->bytes.resize(size);
  }

  void Sync(const std::string& path) override {
    const absl::Status asked = STATUS_OF(Ask("sync", path));
    absl::MutexLock lock(mutex_);
    File* const file = Find(path);
    if (!file->is_directory) return file->Sync(asked);
    Raise(asked);
    for (const auto& [child, old] : Children(state_.synced_names, path))
      state_.synced_names.erase(child);
    state_.synced_names.merge(Children(state_.names, path));
  }

 private:
  struct File {
    void Sync(const absl::Status& asked) {
      is_spoiled |= !asked.ok();
      if (!is_spoiled) synced = bytes;
      Raise(asked);
    }

    bool is_directory = false;
    std::string bytes = {}, synced = {};
    int permissions = 0644;
    bool is_spoiled = false;
  };
  // Each path's place in `files`.
  using Names = std::map<std::string, size_t>;
  struct State {
    std::vector<File> files;
    Names names, synced_names;
  };

  struct Readable final : ReadableFile {
    Readable(MemoryFileSystem& disk, const std::string& path, std::string bytes)
        : ReadableFile(path, bytes.size()), disk(disk), bytes(bytes) {}

    size_t ReadSome(uint64_t offset, absl::Span<char> out) const override {
      disk.Ask("read", name());
      return bytes.copy(out.data(), out.size(), offset);
    }

    MemoryFileSystem& disk;
    const std::string bytes;
  };

  struct Writable final : WritableFile {
    Writable(MemoryFileSystem& disk, const std::string& path, size_t file)
        : disk(disk), path(path), file(file) {}

    void Write(absl::string_view bytes) override {
      const absl::Status asked = STATUS_OF(disk.Ask("write", path));
      absl::MutexLock lock(disk.mutex_);
      disk.state_.files[file].bytes +=
          bytes.substr(0, asked.ok() ? bytes.size() : bytes.size() / 2);
      Raise(asked);
    }
    void Sync() override {
      const absl::Status asked = STATUS_OF(disk.Ask("sync", path));
      absl::MutexLock lock(disk.mutex_);
      disk.state_.files[file].Sync(asked);
    }
    void Close() override { disk.Ask("close", path); }

    MemoryFileSystem& disk;
    const std::string path;
    const size_t file;
  };

  struct Held final : FileLock {
    const std::shared_ptr<bool> token = std::make_shared<bool>();
  };

  // Without a slash at its end.
  static std::string Plain(const std::string& path) {
    std::string plain = *LocalPath(path);
    while (plain.size() > 1 && plain.back() == '/') plain.pop_back();
    return plain;
  }
  static std::string Above(const std::string& path) {
    const std::string plain = Plain(path);
    return plain.substr(0, std::max<size_t>(plain.rfind('/'), 1));
  }
  static Names Children(const Names& names, const std::string& directory) {
    Names children;
    for (const auto& entry : names) {
      if (entry.first != "/" && Above(entry.first) == Plain(directory))
        children.insert(entry);
    }
    return children;
  }

  void Ask(absl::string_view call, const std::string& path) {
    const absl::Status status = before ? before(call, path) : absl::OkStatus();
    if (!status.ok()) Fail(status.code(), path, ": ", status.message());
  }

  size_t Add(const std::string& path, File file)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    state_.files.push_back(std::move(file));
    return state_.names[path] = state_.files.size() - 1;
  }

  File* Find(const std::string& path) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto found = state_.names.find(Plain(path));
    if (found == state_.names.end()) Fail(Code::kNotFound, path);
    return &state_.files[found->second];
  }

  // With this share of the bytes that were not synced.
  DiskImage ImageOf(const Names& names, double share)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    DiskImage image;
    for (const auto& [path, place] : names) {
      const File& file = state_.files[place];
      if (path == "/" ||
          (Above(path) != "/" && !image.count(Above(path) + "/")))
        continue;
      const size_t kept = std::min(file.synced.size(), file.bytes.size());
      image[file.is_directory ? path + "/" : path] =
          share == 0
              ? file.synced
              : file.bytes.substr(0, kept + share * (file.bytes.size() - kept));
    }
    return image;
  }

  absl::Mutex mutex_;
  State state_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::weak_ptr<bool>> owners_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace carls::test
