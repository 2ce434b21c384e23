#include "kernels/io/sharded_files.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "kernels/base/status.h"
#include "kernels/format/saved_tables.h"
#include "kernels/io/files.h"

namespace carls {
namespace {

// The shards' files of the index at `path`, if there is one. A copied index
// names the files of another save, which are not its own.
std::vector<std::string> OwnFiles(const std::string& path) {
  const auto file = OpenFile(path);
  const auto index =
      file.ok() ? ReadIndex(**file).value_or(std::nullopt) : std::nullopt;
  std::vector<std::string> files;
  for (const ShardIndex::Entry& entry : index.value_or(ShardIndex()).entries) {
    const absl::string_view name = entry.file;
    if (name.substr(0, name.rfind('.')) == NameOf(path) && name != NameOf(path))
      files.push_back(Beside(path, name));
  }
  return files;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ByteSource>> OpenSave(const std::string& path) {
  std::vector<std::unique_ptr<ByteSource>> files;
  CARLS_ASSIGN_OR_RETURN(files.emplace_back(), OpenFile(path));
  CARLS_ASSIGN_OR_RETURN(const auto index, ReadIndex(*files[0]));
  if (!index) return std::move(files[0]);
  for (const auto& [size, name] : index->entries) {
    if (name.empty()) continue;
    // Beside the index, or in a folder of links, beside the link to it.
    auto file = OpenFile(Beside(FollowLinks(path), name));
    if (absl::IsNotFound(file.status())) file = OpenFile(Beside(path, name));
    if (absl::IsNotFound(file.status()))
      return files[0]->Damaged(
          absl::StrCat("the file ", name, " is not beside it"));
    CARLS_RETURN_IF_ERROR(file.status());
    if ((*file)->size() != size)
      return files[0]->Damaged(
          absl::StrCat(name, " has ", (*file)->size(), " bytes, not ", size));
    files.push_back(*std::move(file));
  }
  return Concatenate(std::move(files), path);
}

absl::StatusOr<std::vector<std::string>> PlanShards(const std::string& path,
                                                    int64_t count) {
  CARLS_ASSIGN_OR_RETURN(const std::string target, FileToReplace(path));
  const int64_t time = absl::ToUnixMicros(absl::Now());
  std::vector<std::string> paths;
  for (int64_t shard = 0; shard < count; ++shard)
    paths.push_back(absl::StrCat(target, ".", time, "-", shard, "-of-", count));
  return paths;
}

absl::Status CommitShards(const std::string& path,
                          absl::Span<const std::string> shard_paths) {
  ShardIndex index;
  for (const std::string& shard : shard_paths) {
    const auto found = FileSystemOf(shard).Stat(shard);
    if (!found.ok()) {
      return absl::Status(
          found.status().code(),
          absl::StrCat("Could not write ", path,
                       ", which all shards must see in one file system: ",
                       found.status().message()));
    }
    index.entries.push_back({found->size, NameOf(shard)});
  }
  const std::vector<std::string> old = OwnFiles(FollowLinks(path));
  CARLS_RETURN_IF_ERROR(WriteAtomically(
      path, [&](ByteSink sink) { return WriteIndex(index, sink); }));
  for (const std::string& file : old) {
    const auto is_file = [&](const ShardIndex::Entry& entry) {
      return entry.file == NameOf(file);
    };
    if (std::none_of(index.entries.begin(), index.entries.end(), is_file))
      FileSystemOf(file).Remove(file).IgnoreError();
  }
  return absl::OkStatus();
}

}  // namespace carls
