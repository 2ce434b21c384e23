// Read-only tables, made of saves.
#pragma once

#include <vector>

#include "kernels/format/table_reader.h"
#include "kernels/io/version_files.h"
#include "kernels/table/table.h"

namespace carls {

// In these two, `disk` may be null.
std::shared_ptr<Table> ReplicaOfSave(const std::string& path,
                                     std::shared_ptr<Disk> disk,
                                     const Threads& threads);
std::shared_ptr<Table> ReplicaOfVersion(const TableOptions& trained,
                                        const std::vector<ShardFiles>& shards,
                                        std::shared_ptr<Disk> disk,
                                        const Threads& threads);

// A file of changes for a replica. It has been read and verified,
// so those who wait while it is applied do not wait for a file system.
struct ReplicaChange {
  std::shared_ptr<Table> replica;
  std::shared_ptr<const ByteSource> name;  // For errors. It has no bytes.
  std::shared_ptr<LoadedTable> rows;
  Shard shard = {};  // That of the saved table which they are for.
};

ReplicaChange ReadChange(std::shared_ptr<Table> replica,
                         const std::string& path, int64_t mark,
                         const Threads& threads);
void ApplyChanges(const std::vector<ReplicaChange>& changes,
                  const Threads& threads);

}  // namespace carls
