#include "kernels/io/files.h"

#include <algorithm>
#include <filesystem>
#include <random>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "kernels/format/saved_tables.h"

namespace carls {
namespace {

constexpr char kTemporaryStart[] = "carls-";
constexpr char kTemporaryEnd[] = ".tmp";

void CheckPath(const std::string& path) {
  if (!path.empty() && path.find('\0') == std::string::npos) return;
  Refuse("path is \"", absl::CHexEscape(path), "\", but must name a file.");
}

std::string DirectoryOf(absl::string_view path) {
  const std::string above =
      Beside(path.substr(0, path.find_last_not_of('/') + 1), "");
  return above.empty() ? "." : above;
}

void WriteAndRename(const std::string& path,
                    absl::FunctionRef<void(ByteSink)> write) {
  FileSystem& files = FileSystemOf(path);
  CreateDirectories(DirectoryOf(path));
  std::random_device random;
  const std::string temporary =
      Beside(path, absl::StrCat(kTemporaryStart, absl::Hex(random()),
                                absl::Hex(random()), kTemporaryEnd));
  // A file that its owner made private stays so.
  std::optional<int> permissions;
  if (const auto old = LocalPath(path) ? TryStat(path) : std::nullopt)
    permissions = old->permissions | 0400;
  absl::Cleanup remover = [&] { TryRemove(temporary); };
  const auto file = files.Create(temporary, permissions);
  write([&](absl::string_view bytes) { file->Append(bytes); });
  file->Flush();
  file->Close();
  files.Sync(temporary);
  files.Rename(temporary, path);
  std::move(remover).Cancel();
  files.Sync(DirectoryOf(path));
}

// The shards' files of the index at `path`, if there is one. A copied index
// names the files of another save, which are not its own.
std::vector<std::string> OwnFiles(const std::string& path) {
  const auto read = [&] {
    return ReadIndex(*OpenFile(path)).value_or(ShardIndex());
  };
  std::vector<std::string> files;
  for (const ShardIndex::Entry& entry :
       Attempt(read).value_or(ShardIndex()).entries) {
    const absl::string_view name = entry.file;
    if (name.substr(0, name.rfind('.')) == NameOf(path) && name != NameOf(path))
      files.push_back(Beside(path, name));
  }
  return files;
}

}  // namespace

std::optional<FileInfo> TryStat(const std::string& path) {
  return Attempt([&] { return FileSystemOf(path).Stat(path); });
}

void TryRemove(const std::string& path) {
  StatusOf([&] { FileSystemOf(path).Remove(path); }).IgnoreError();
}

void RemoveLastingly(const std::string& path) {
  FileSystem& files = FileSystemOf(path);
  const absl::Status removed = StatusOf([&] { files.Remove(path); });
  if (!absl::IsNotFound(removed)) Raise(removed);
  files.Sync(DirectoryOf(path));
}

void CreateDirectories(const std::string& path) {
  FileSystem& files = FileSystemOf(path);
  const std::string above = DirectoryOf(path);
  const auto create = [&] { files.CreateDirectory(path); };
  absl::Status created = StatusOf(create);
  if (absl::IsNotFound(created) && above != path) {
    CreateDirectories(above);
    created = StatusOf(create);
  }
  if (!created.ok()) {
    const auto found =
        absl::IsAlreadyExists(created) ? files.Stat(path) : TryStat(path);
    if (!found) Raise(created);
    if (found->is_directory) return;
    Fail(Code::kFailedPrecondition, path, " is not a directory.");
  }
  // A directory may take new names from a user who cannot open it.
  const absl::Status synced = StatusOf([&] { files.Sync(above); });
  if (!absl::IsPermissionDenied(synced)) Raise(synced);
}

std::unique_ptr<FileLock> LockDirectory(const std::string& path) {
  CreateDirectories(path);
  return FileSystemOf(path).Lock(path + "/LOCK");
}

std::string Beside(absl::string_view path, absl::string_view name) {
  return absl::StrCat(path.substr(0, path.rfind('/') + 1), name);
}

std::string NameOf(absl::string_view path) {
  return std::string(path.substr(path.rfind('/') + 1));
}

std::string FollowLinks(const std::string& path) {
  constexpr int kMostLinks = 40;
  std::string target = path;
  for (int links = 0; links < kMostLinks; ++links) {
    const std::optional<std::string> next = FileSystemOf(path).ReadLink(target);
    if (!next) break;
    target = std::filesystem::path(*LocalPath(target)).parent_path() / *next;
  }
  return target;
}

std::string FileToReplace(const std::string& path) {
  CheckPath(path);
  const std::string target = FollowLinks(path);
  // Renaming onto a device or a pipe would put a file in its place.
  const auto is_no_file = [&](FileSystem& files) {
    const auto old = TryStat(target);
    return old ? !old->is_file : files.ReadLink(target).has_value();
  };
  if (NameOf(target).empty() ||
      (LocalPath(target) && is_no_file(FileSystemOf(target)))) {
    Fail(Code::kFailedPrecondition, "Could not write ", path,
         ": it is a directory, a device or a pipe, not a file.");
  }
  return target;
}

void WriteAtomically(const std::string& path,
                     absl::FunctionRef<void(ByteSink)> write) {
  const std::string target = FileToReplace(path);
  try {
    WriteAndRename(target, write);
  } catch (const Failure& failure) {
    Fail(failure.code(), "Could not write ", path, ": ", failure.message());
  }
}

bool IsTemporaryFile(absl::string_view name) {
  return absl::StartsWith(name, kTemporaryStart) &&
         absl::EndsWith(name, kTemporaryEnd);
}

std::unique_ptr<ByteSource> OpenFile(const std::string& path) {
  CheckPath(path);
  return FileSystemOf(path).Open(path);
}

std::unique_ptr<ByteSource> OpenIfThere(const std::string& path) {
  return Attempt([&] { return OpenFile(path); }, Code::kNotFound)
      .value_or(nullptr);
}

std::unique_ptr<ByteSource> OpenSave(const std::string& path) {
  std::vector<std::unique_ptr<ByteSource>> files;
  files.push_back(OpenFile(path));
  const auto index = ReadIndex(*files[0]);
  if (!index) return std::move(files[0]);
  for (const auto& [size, name] : index->entries) {
    if (name.empty()) continue;
    // Beside the index, or in a folder of links, beside the link to it.
    auto file = OpenIfThere(Beside(FollowLinks(path), name));
    if (!file) file = OpenIfThere(Beside(path, name));
    if (!file) files[0]->Reject("the file ", name, " is not beside it");
    if (file->size() != size)
      files[0]->Reject(name, " has ", file->size(), " bytes, not ", size);
    files.push_back(std::move(file));
  }
  return Concatenate(std::move(files), path);
}

std::vector<std::string> PlanShards(const std::string& path, int64_t count) {
  const std::string target = FileToReplace(path);
  const int64_t time = absl::ToUnixMicros(absl::Now());
  std::vector<std::string> paths;
  for (int64_t shard = 0; shard < count; ++shard)
    paths.push_back(absl::StrCat(target, ".", time, "-", shard, "-of-", count));
  return paths;
}

void CommitShards(const std::string& path,
                  absl::Span<const std::string> shard_paths) {
  ShardIndex index;
  try {
    for (const std::string& shard : shard_paths)
      index.entries.push_back(
          {FileSystemOf(shard).Stat(shard).size, NameOf(shard)});
  } catch (const Failure& failure) {
    Fail(failure.code(), "Could not write ", path,
         ", which all shards must see in one file system: ", failure.message());
  }
  const std::vector<std::string> old = OwnFiles(FollowLinks(path));
  WriteAtomically(path, [&](ByteSink sink) { WriteIndex(index, sink); });
  for (const std::string& file : old) {
    const auto is_file = [&](const ShardIndex::Entry& entry) {
      return entry.file == NameOf(file);
    };
    if (std::none_of(index.entries.begin(), index.entries.end(), is_file))
      TryRemove(file);
  }
}

}  // namespace carls
