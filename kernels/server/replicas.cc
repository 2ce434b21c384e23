#include "kernels/server/replicas.h"

#include "kernels/base/status.h"
#include "kernels/config/config.h"
#include "kernels/config/saved_options.h"
#include "kernels/format/saved_tables.h"
#include "kernels/format/table_reader.h"
#include "kernels/io/files.h"
#include "kernels/io/sharded_files.h"
#include "kernels/store/calls.h"

namespace carls {
namespace {

absl::Status RestoreFiles(Store& store, const ShardFiles& paths,
                          const Threads& threads) {
  if (paths.empty())
    return absl::DataLossError("A shard of this version has no file.");
  std::vector<std::unique_ptr<ByteSource>> files;
  std::vector<calls::Restore::Link> links;
  for (const std::string& path : paths) {
    CARLS_ASSIGN_OR_RETURN(files.emplace_back(), OpenFile(path));
    links.push_back({path, files.back()->size()});
  }
  const auto source = Concatenate(std::move(files), paths.back());
  return store.Run(calls::Restore{*source, false, links}, threads);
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

absl::Status AdvanceReplica(HostedTable& replica, const std::string& path,
                            const Threads& threads) {
  return RestoreFiles(replica.store(), {path}, threads);
}

}  // namespace carls
