#include "kernels/io/sharded_files.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "kernels/format/saved_tables.h"
#include "kernels/io/files.h"

namespace carls {
namespace {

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
