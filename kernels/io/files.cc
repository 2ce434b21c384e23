#include "kernels/io/files.h"

#include <filesystem>
#include <random>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"

namespace carls {
namespace {

constexpr char kTemporaryStart[] = "carls-";
constexpr char kTemporaryEnd[] = ".tmp";

absl::Status CheckPath(const std::string& path) {
  if (!path.empty() && path.find('\0') == std::string::npos)
    return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "path is \"", absl::CHexEscape(path), "\", but must name a file."));
}

std::string DirectoryOf(absl::string_view path) {
  const std::string above =
      Beside(path.substr(0, path.find_last_not_of('/') + 1), "");
  return above.empty() ? "." : above;
}

absl::Status WriteAndRename(const std::string& path,
                            absl::FunctionRef<absl::Status(ByteSink)> write) {
  FileSystem& files = FileSystemOf(path);
  CARLS_RETURN_IF_ERROR(CreateDirectories(DirectoryOf(path)));
  std::random_device random;
  const std::string temporary =
      Beside(path, absl::StrCat(kTemporaryStart, absl::Hex(random()),
                                absl::Hex(random()), kTemporaryEnd));
  // A file that its owner made private stays so.
  std::optional<int> permissions;
  if (LocalPath(path)) {
    if (const auto old = files.Stat(path); old.ok())
      permissions = old->permissions | 0400;
  }
  absl::Cleanup remover = [&] { files.Remove(temporary).IgnoreError(); };
  CARLS_ASSIGN_OR_RETURN(const auto file, files.Create(temporary, permissions));
  CARLS_RETURN_IF_ERROR(
      write([&](absl::string_view bytes) { return file->Append(bytes); }));
  CARLS_RETURN_IF_ERROR(file->Flush());
  CARLS_RETURN_IF_ERROR(file->Close());
  CARLS_RETURN_IF_ERROR(files.Sync(temporary));
  CARLS_RETURN_IF_ERROR(files.Rename(temporary, path));
  std::move(remover).Cancel();
  return files.Sync(DirectoryOf(path));
}

}  // namespace

absl::Status RemoveLastingly(const std::string& path) {
  FileSystem& files = FileSystemOf(path);
  const absl::Status removed = files.Remove(path);
  if (!absl::IsNotFound(removed)) CARLS_RETURN_IF_ERROR(removed);
  return files.Sync(DirectoryOf(path));
}

absl::Status CreateDirectories(const std::string& path) {
  FileSystem& files = FileSystemOf(path);
  const std::string above = DirectoryOf(path);
  absl::Status created = files.CreateDirectory(path);
  if (absl::IsNotFound(created) && above != path) {
    CARLS_RETURN_IF_ERROR(CreateDirectories(above));
    created = files.CreateDirectory(path);
  }
  if (!created.ok()) {
    const auto found = files.Stat(path);
    if (!found.ok())
      return absl::IsAlreadyExists(created) ? found.status() : created;
    if (found->is_directory) return absl::OkStatus();
    return absl::FailedPreconditionError(path + " is not a directory.");
  }
  // A directory may take new names from a user who cannot open it.
  const absl::Status synced = files.Sync(above);
  return absl::IsPermissionDenied(synced) ? absl::OkStatus() : synced;
}

absl::StatusOr<std::unique_ptr<FileLock>> LockDirectory(
    const std::string& path) {
  CARLS_RETURN_IF_ERROR(CreateDirectories(path));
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

absl::StatusOr<std::string> FileToReplace(const std::string& path) {
  CARLS_RETURN_IF_ERROR(CheckPath(path));
  const std::string target = FollowLinks(path);
  // Renaming onto a device or a pipe would put a file in its place.
  const auto is_no_file = [&](FileSystem& files) {
    const auto old = files.Stat(target);
    return old.ok() ? !old->is_file : files.ReadLink(target).has_value();
  };
  if (NameOf(target).empty() ||
      (LocalPath(target) && is_no_file(FileSystemOf(target)))) {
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
  return FileSystemOf(path).Open(path);
}

}  // namespace carls
