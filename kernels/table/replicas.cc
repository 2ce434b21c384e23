#include "kernels/table/replicas.h"

#include "kernels/config/saved_options.h"
#include "kernels/format/table_reader.h"
#include "kernels/io/files.h"
#include "kernels/io/sharded_files.h"
#include "kernels/service/codec.h"
#include "kernels/store/local_store.h"

namespace carls {

std::shared_ptr<Table> ReplicaOfSave(const std::string& path,
                                     const Threads& threads) {
  const auto source = OpenSave(path);
  const FileHeader header = InspectTable(*source, false, threads);
  if (header.base) FailNotAtBase(*source);
  auto table = Table::Replica(SavedOptions(*source, header));
  table->store().Run(calls::Restore{*source, false}, threads);
  return table;
}

std::shared_ptr<Table> ReplicaOfVersion(const TableOptions& trained,
                                        const std::vector<ShardFiles>& shards,
                                        const Threads& threads) {
  auto table = Table::Replica(trained);
  if (shards.size() == 1) {
    RestoreChains({{&table->client(), shards[0], false}}, threads);
    return table;
  }
  const auto source =
      OpenCord(JoinShards(table->options(), shards, false, threads),
               absl::StrCat("The shards of \"", trained.name, "\""));
  table->store().Run(calls::Restore{*source, false}, threads);
  return table;
}

ReplicaChange ReadChange(std::shared_ptr<Table> replica,
                         const std::string& path, int64_t mark,
                         const Threads& threads) {
  if (!replica->options().skips_saved_state) Refuse("The table is no replica.");
  const auto file = OpenFile(path);
  // The bytes, and then the rows that are made of them.
  CheckMemory(2.0 * file->size(), "Loading " + path);
  Buffer<char> bytes(file->size());
  file->Read(0, bytes.span());
  ReplicaChange change = {std::move(replica),
                          OpenCord(Give(std::move(bytes)), path)};
  CheckMark(*change.bytes, mark, true, threads);
  return change;
}

void ApplyChanges(const std::vector<ReplicaChange>& changes,
                  const Threads& threads) {
  for (const auto& [replica, bytes, shard] : changes)
    shard.count > 1
        ? replica->local()->MergeShard(*bytes, shard, threads)
        : replica->store().Run(
              calls::Restore{*bytes, false, {{bytes->name(), bytes->size()}}},
              threads);
}

}  // namespace carls
