// Whole files, in whichever file system their paths name, and saves whose
// shards are files of their own beside an index.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "kernels/format/records.h"
#include "kernels/platform/file_system.h"

namespace carls {

// The path of `name` in the directory of `path`, and the last part of `path`.
std::string Beside(absl::string_view path, absl::string_view name);
std::string NameOf(absl::string_view path);

// The path that a symbolic link leads to, even if no file is there yet.
std::string FollowLinks(const std::string& path);
// The same, if a file can be written there.
std::string FileToReplace(const std::string& path);

// Replaces the file at `path` by what `write` produces, or else leaves it as it
// was, even if the process or the machine dies. Creates missing directories.
void WriteAtomically(const std::string& path,
                     absl::FunctionRef<void(ByteSink)> write);
// Whether a file of this name is one that WriteAtomically has yet to rename.
bool IsTemporaryFile(absl::string_view name);

// These two pass over any failure.
std::optional<FileInfo> TryStat(const std::string& path);
void TryRemove(const std::string& path);

// Removes a file, if it is there, so that no crash brings it back.
void RemoveLastingly(const std::string& path);
// Creates a directory and any above it, so that they outlast a crash.
void CreateDirectories(const std::string& path);
// Keeps all other owners out of a local directory, which it creates if need be.
// Null if another owner has it.
std::unique_ptr<FileLock> LockDirectory(const std::string& path);

std::unique_ptr<ByteSource> OpenFile(const std::string& path);
// The same, but null if there is no such file.
std::unique_ptr<ByteSource> OpenIfThere(const std::string& path);

// As OpenFile, but an index is followed by the files that it names.
std::unique_ptr<ByteSource> OpenSave(const std::string& path);

// New paths for the shards of a save to `path`, if one can be written there.
std::vector<std::string> PlanShards(const std::string& path, int64_t count);

// Makes `path` the index of the files that were written at those paths. Then
// deletes the files of the index that was there.
void CommitShards(const std::string& path,
                  absl::Span<const std::string> shard_paths);

}  // namespace carls
