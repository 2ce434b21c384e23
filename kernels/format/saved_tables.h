// A save is one table, or an index and then a table for each shard.
// docs/file-format.md defines the index.
#pragma once

#include "kernels/format/file_header.h"
#include "kernels/format/records.h"
#include "kernels/model/shard.h"

namespace carls {

struct ShardIndex {
  struct Entry {
    uint64_t size;
    // The file beside the index that holds the shard. Empty if it follows.
    std::string file;
  };

  std::vector<Entry> entries;
  // Set by ReadIndex: where it ends.
  uint64_t end = 0;
};

void WriteIndex(const ShardIndex& index, ByteSink sink);
// Nothing if `source` does not start as an index does.
std::optional<ShardIndex> ReadIndex(const ByteSource& source);

// The tables of a save that hold keys of one shard. Refers to the source.
struct SavedTables {
  struct Saved {
    std::unique_ptr<ByteSource> source;
    FileHeader header;
  };

  static SavedTables Open(const ByteSource& source, Shard shard = {});

  std::vector<Saved> all;
  // As if they were one table. Its rows and waiting gradients may include those
  // of other shards, and its sections mean nothing.
  FileHeader header;
  // About how many of those rows are the shard's.
  int64_t own_rows = 0;
  // Whether they hold the order in which their rows were used.
  bool has_order = false;
};

}  // namespace carls
