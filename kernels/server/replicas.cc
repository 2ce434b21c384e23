#include "kernels/server/replicas.h"

#include "kernels/base/status.h"
#include "kernels/config/config.h"
#include "kernels/config/saved_options.h"
#include "kernels/format/saved_tables.h"
#include "kernels/format/table_reader.h"
#include "kernels/io/chain.h"
#include "kernels/io/files.h"
#include "kernels/io/sharded_files.h"
#include "kernels/service/codec.h"
#include "kernels/store/calls.h"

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

absl::StatusOr<std::shared_ptr<HostedTable>> ReplicaOfSave(
    const std::string& path, const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(const auto source, OpenSave(path));
  CARLS_ASSIGN_OR_RETURN(const FileHeader header,
                         InspectTable(*source, false, threads));
  if (header.base) return NotAtBase(*source);
  CARLS_ASSIGN_OR_RETURN(const TableOptions options,
                         SavedOptions(*source, header));
  CARLS_ASSIGN_OR_RETURN(auto table, HostedTable::Replica(options));
  CARLS_RETURN_IF_ERROR(
      table->store().Run(calls::Restore{*source, false}, threads));
  return table;
}

absl::StatusOr<std::shared_ptr<HostedTable>> ReplicaOfVersion(
    const std::string& name, absl::string_view config,
    const std::vector<ShardFiles>& shards, const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(TableOptions options, ParseTableOptions(config));
  options.name = name;
  CARLS_ASSIGN_OR_RETURN(auto table, HostedTable::Replica(options));
  if (shards.size() == 1) {
    CARLS_RETURN_IF_ERROR(RestoreFiles(table->store(), shards[0], threads));
    return table;
  }
  CARLS_ASSIGN_OR_RETURN(absl::Cord joined,
                         JoinShards(table->options(), shards, threads));
  const auto source =
      OpenCord(std::move(joined), absl::StrCat("The shards of \"", name, "\""));
  CARLS_RETURN_IF_ERROR(
      table->store().Run(calls::Restore{*source, false}, threads));
  return table;
}

absl::StatusOr<ReplicaChange> ReadChange(std::shared_ptr<HostedTable> replica,
                                         const std::string& path, int64_t mark,
                                         const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(const auto file, OpenFile(path));
  // The bytes, and then the rows that are made of them.
  CARLS_RETURN_IF_ERROR(CheckMemory(2.0 * file->size(), "Loading " + path));
  Buffer<char> bytes(file->size());
  CARLS_RETURN_IF_ERROR(file->Read(0, bytes.span()));
  ReplicaChange change = {std::move(replica),
                          OpenCord(Give(std::move(bytes)), path)};
  CARLS_RETURN_IF_ERROR(CheckMark(*change.bytes, mark, true, threads));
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
