#include "kernels/table/replicas.h"

#include "kernels/base/status.h"
#include "kernels/config/saved_options.h"
#include "kernels/format/saved_tables.h"
#include "kernels/format/table_reader.h"
#include "kernels/io/chain.h"
#include "kernels/io/files.h"
#include "kernels/io/sharded_files.h"
#include "kernels/service/codec.h"
#include "kernels/store/local_store.h"

namespace carls {
namespace {

absl::Status RestoreFiles(Store& store, const ShardFiles& paths,
                          const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(const Chain chain, OpenChain(paths));
  return store.Run(calls::Restore{*chain.source, false, chain.links}, threads);
}

// Changes go by row numbers, which only a table with just that shard's rows
// has.
absl::StatusOr<absl::Cord> JoinShards(const TableOptions& options,
                                      const std::vector<ShardFiles>& shards,
                                      const Threads& threads) {
  absl::Cord joined;
  const auto append = [&](absl::string_view bytes) {
    CARLS_RETURN_IF_ERROR(CheckMemory(bytes.size(), "Joining the shards"));
    joined.Append(bytes);
    return absl::OkStatus();
  };
  ShardIndex index;
  for (const ShardFiles& files : shards) {
    LocalStore shard(options);
    const size_t start = joined.size();
    CARLS_RETURN_IF_ERROR(RestoreFiles(shard, files, threads));
    CARLS_RETURN_IF_ERROR(shard.Run(calls::Save{{}, append}, threads));
    index.entries.push_back({joined.size() - start, ""});
  }
  const absl::Cord saves = std::exchange(joined, {});
  CARLS_RETURN_IF_ERROR(WriteIndex(index, append));
  joined.Append(saves);
  return joined;
}

}  // namespace

std::shared_ptr<Table> ReplicaOfSave(const std::string& path,
                                     const Threads& threads) {
  const auto source = ValueOf(OpenSave(path));
  const FileHeader header = ValueOf(InspectTable(*source, false, threads));
  if (header.base) Raise(NotAtBase(*source));
  auto table = Table::Replica(ValueOf(SavedOptions(*source, header)));
  Raise(table->store().Run(calls::Restore{*source, false}, threads));
  return table;
}

std::shared_ptr<Table> ReplicaOfVersion(const TableOptions& trained,
                                        const std::vector<ShardFiles>& shards,
                                        const Threads& threads) {
  auto table = Table::Replica(trained);
  if (shards.size() == 1) {
    Raise(RestoreFiles(table->store(), shards[0], threads));
    return table;
  }
  const auto source =
      OpenCord(ValueOf(JoinShards(table->options(), shards, threads)),
               absl::StrCat("The shards of \"", trained.name, "\""));
  Raise(table->store().Run(calls::Restore{*source, false}, threads));
  return table;
}

ReplicaChange ReadChange(std::shared_ptr<Table> replica,
                         const std::string& path, int64_t mark,
                         const Threads& threads) {
  if (!replica->options().skips_saved_state) Refuse("The table is no replica.");
  const auto file = ValueOf(OpenFile(path));
  // The bytes, and then the rows that are made of them.
  Raise(CheckMemory(2.0 * file->size(), "Loading " + path));
  Buffer<char> bytes(file->size());
  Raise(file->Read(0, bytes.span()));
  ReplicaChange change = {std::move(replica),
                          OpenCord(Give(std::move(bytes)), path)};
  Raise(CheckMark(*change.bytes, mark, true, threads));
  return change;
}

absl::Status ApplyChanges(const std::vector<ReplicaChange>& changes,
                          const Threads& threads) {
  for (const auto& [replica, bytes] : changes)
    CARLS_RETURN_IF_ERROR(replica->store().Run(
        calls::Restore{*bytes, false, {{bytes->name(), bytes->size()}}},
        threads));
  return absl::OkStatus();
}

}  // namespace carls
