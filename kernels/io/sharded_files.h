// A save whose shards are files of their own, beside an index that names them.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "kernels/format/records.h"

namespace carls {

// As OpenFile, but an index is followed by the files that it names.
std::unique_ptr<ByteSource> OpenSave(const std::string& path);

// New paths for the shards of a save to `path`, if one can be written there.
std::vector<std::string> PlanShards(const std::string& path, int64_t count);

// Makes `path` the index of the files that were written at those paths. Then
// deletes the files of the index that was there.
void CommitShards(const std::string& path,
                  absl::Span<const std::string> shard_paths);

}  // namespace carls
