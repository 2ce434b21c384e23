// Read-only tables, made of saves.
#pragma once

#include <vector>

#include "kernels/io/version_files.h"
#include "kernels/table/table.h"

namespace carls {

std::shared_ptr<Table> ReplicaOfSave(const std::string& path,
                                     const Threads& threads);
std::shared_ptr<Table> ReplicaOfVersion(const TableOptions& trained,
                                        const std::vector<ShardFiles>& shards,
                                        const Threads& threads);

// A file of changes for a replica. It is in memory and verified,
// so those who wait while it is applied do not wait for a file system.
struct ReplicaChange {
  std::shared_ptr<Table> replica;
  std::shared_ptr<const ByteSource> bytes;
  Shard shard = {};  // That of the saved table which they are for.
};

ReplicaChange ReadChange(std::shared_ptr<Table> replica,
                         const std::string& path, int64_t mark,
                         const Threads& threads);
void ApplyChanges(const std::vector<ReplicaChange>& changes,
                  const Threads& threads);

}  // namespace carls
