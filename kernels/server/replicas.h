// Read-only tables, made of saves.
#pragma once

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

// A file of changes for a replica of one shard. It is in memory and verified,
// so those who wait while it is applied do not wait for a file system.
struct ReplicaChange {
  std::shared_ptr<HostedTable> replica;
  std::shared_ptr<const ByteSource> bytes;
};

absl::StatusOr<ReplicaChange> ReadChange(std::shared_ptr<HostedTable> replica,
                                         const std::string& path, int64_t mark,
                                         const Threads& threads);
absl::Status ApplyChanges(const std::vector<ReplicaChange>& changes,
                          const Threads& threads);

}  // namespace carls
