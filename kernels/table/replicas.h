// Read-only tables, made of saves.
#pragma once

#include <vector>

#include "kernels/config/config.h"
#include "kernels/format/saved_tables.h"
#include "kernels/format/table_reader.h"
#include "kernels/io/files.h"
#include "kernels/io/version_files.h"
#include "kernels/store/local_store.h"
#include "kernels/table/table.h"

namespace carls {

// In these two, `disk` may be null.
inline std::shared_ptr<Table> ReplicaOfSave(const std::string& path,
                                            std::shared_ptr<Disk> disk,
                                            const Threads& threads) {
  const auto source = OpenSave(path);
  const FileHeader header = InspectTable(*source, false, threads);
  if (header.base) FailNotAtBase(*source);
  auto table = Table::Replica(SavedOptions(*source, header), disk);
  table->store().Run(calls::Restore{*source, false}, threads);
  return table;
}

inline std::shared_ptr<Table> ReplicaOfVersion(
    const TableOptions& trained, const std::vector<ShardFiles>& shards,
    std::shared_ptr<Disk> disk, const Threads& threads) {
  auto table = Table::Replica(trained, disk);
  if (shards.size() == 1) {
    RestoreChains({{&table->client(), shards[0], false}}, threads);
    return table;
  }
  // The shards' whole files are one save, if an index goes before them.
  ShardIndex index;
  std::vector<std::unique_ptr<ByteSource>> files(1);
  for (const ShardFiles& paths : shards) {
    if (paths.empty())
      Fail(Code::kDataLoss, "A shard of this version has no file.");
    index.entries.push_back(
        {files.emplace_back(OpenFile(paths[0]))->size(), ""});
  }
  absl::Cord start;
  WriteIndex(index, [&](absl::string_view bytes) { start.Append(bytes); });
  files[0] = OpenCord(start, "");
  const auto source = Concatenate(
      std::move(files), absl::StrCat("The shards of \"", trained.name, "\""));
  table->store().Run(calls::Restore{*source, false}, threads);
  for (int64_t shard = 0, count = shards.size(); shard < count; ++shard) {
    int64_t mark = ReadHeader(*OpenFile(shards[shard][0])).mark;
    for (const std::string& path : absl::MakeSpan(shards[shard]).subspan(1)) {
      const auto file = OpenFile(path);
      LoadedTable changes = table->local()->Read(*file, threads);
      if (!changes.base ||
          changes.base->mark != std::exchange(mark, changes.mark))
        file->Reject("it does not follow the version before");
      table->local()->Merge(*file, changes, {shard, count}, threads);
    }
  }
  return table;
}

// A file of changes for a replica. It has been read and verified,
// so those who wait while it is applied do not wait for a file system.
struct ReplicaChange {
  std::shared_ptr<Table> replica;
  std::shared_ptr<const ByteSource> name;  // For errors. It has no bytes.
  std::shared_ptr<LoadedTable> rows;
  Shard shard = {};  // That of the saved table which they are for.
};

inline ReplicaChange ReadChange(std::shared_ptr<Table> replica,
                                const std::string& path, int64_t mark,
                                const Threads& threads) {
  if (!replica->options().skips_saved_state) Refuse("The table is no replica.");
  const auto file = OpenFile(path);
  CheckMark(*file, mark, false, threads);
  return {
      replica, OpenCord({}, path),
      std::make_shared<LoadedTable>(replica->local()->Read(*file, threads))};
}

inline void ApplyChanges(const std::vector<ReplicaChange>& changes,
                         const Threads& threads) {
  for (const ReplicaChange& change : changes) change.rows->claim.reset();
  for (const auto& [replica, name, rows, shard] : changes) {
    if (rows->base)
      replica->local()->CheckRoomFor(rows->base->rows_after * shard.count);
  }
  for (const auto& [replica, name, rows, shard] : changes)
    replica->local()->Merge(*name, *rows, shard, threads);
}

}  // namespace carls
