// Read-only tables, made of saves.
#ifndef CARLS_KERNELS_SERVER_REPLICAS_H_
#define CARLS_KERNELS_SERVER_REPLICAS_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/base/threads.h"
#include "kernels/server/hosted_table.h"

namespace carls {

// The files of one shard in an archive: a whole save, then those of its
// changes.
using ShardFiles = std::vector<std::string>;

absl::StatusOr<std::shared_ptr<HostedTable>> ReplicaOfSave(
    const std::string& path, const Threads& threads);
absl::StatusOr<std::shared_ptr<HostedTable>> ReplicaOfVersion(
    const std::string& name, absl::string_view config,
    const std::vector<ShardFiles>& shards, const Threads& threads);
// Takes the next file of changes. The version must have had one shard.
absl::Status AdvanceReplica(HostedTable& replica, const std::string& path,
                            const Threads& threads);

}  // namespace carls

#endif  // CARLS_KERNELS_SERVER_REPLICAS_H_
