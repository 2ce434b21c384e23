// A save is one table, or an index and then a table for each shard.
// docs/file-format.md defines the index.
#pragma once

#include "absl/strings/match.h"
#include "kernels/format/file_header.h"
#include "kernels/format/records.h"
#include "kernels/model/options.h"

namespace carls {

inline constexpr absl::string_view kIndexMagic = "CARLS shards\n";

inline constexpr uint32_t kIndexVersion = 1;

// Adds a shard to the header of the whole. False if it is another table's.
inline bool Merge(const FileHeader& shard, FileHeader& whole) {
  if (shard.dim != whole.dim || shard.key_type != whole.key_type ||
      shard.rule != whole.rule || shard.bias != whole.bias || shard.base)
    return false;
  whole.rows += shard.rows;
  whole.client.waiting += shard.client.waiting;
  const Progress& own = shard.progress;
  Progress& all = whole.progress;
  all.step = std::max(all.step, own.step);
  all.clock = std::max(all.clock, own.clock);
  all.training_draws = std::max(all.training_draws, own.training_draws);
  all.inference_draws = std::max(all.inference_draws, own.inference_draws);
  all.admissions += std::min(own.admissions, kLargestCount - all.admissions);
  all.evictions += std::min(own.evictions, kLargestCount - all.evictions);
  return true;
}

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

inline void WriteIndex(const ShardIndex& index, ByteSink sink) {
  RecordWriter writer(sink, {});
  const uint32_t count = index.entries.size();
  writer.Write({kIndexMagic, BytesOf(&kIndexVersion), BytesOf(&count)});
  for (const auto& [size, file] : index.entries)
    writer.Write({BytesOf(&size), file});
}

// Nothing if `source` does not start as an index does.
inline std::optional<ShardIndex> ReadIndex(const ByteSource& source) {
  if (!StartsWithMagic(source, kIndexMagic)) return std::nullopt;
  constexpr char kImpossible[] = "its index of shards is impossible";
  ShardIndex index;
  const Opening first =
      ReadOpening(source, index.end, kIndexMagic, kIndexVersion);
  absl::string_view bytes = first.rest;
  uint32_t count;
  if (!Take(bytes, count) || count < 1 || count > kMaxShards)
    source.Reject(kImpossible);
  index.entries.resize(count);
  for (auto& [size, file] : index.entries) {
    file = ReadNext(source, index.end);
    if (bytes = file; !Take(bytes, size) || absl::StrContains(bytes, '/'))
      source.Reject(kImpossible);
    file.erase(0, sizeof(size));
  }
  return index;
}

// The tables of a save that hold keys of one shard. Refers to the source.
struct SavedTables {
  struct Saved {
    std::unique_ptr<ByteSource> source;
    FileHeader header;
  };

  static SavedTables Open(const ByteSource& source, Shard shard = {}) {
    const std::optional<ShardIndex> found = ReadIndex(source);
    const ShardIndex index = found.value_or(ShardIndex{{{source.size(), ""}}});
    const int64_t count = index.entries.size();
    SavedTables tables;
    uint64_t begin = index.end;
    for (int64_t i = 0; i < count; begin += index.entries[i++].size) {
      const uint64_t size = index.entries[i].size;
      if (size > source.size() - begin)
        source.Reject("it is cut short, in shard ", i);
      if (count == shard.count && i != shard.index) continue;
      auto slice =
          SliceOf(source, begin, size,
                  found ? absl::StrCat("Shard ", i, " of ", source.name())
                        : source.name());
      FileHeader header = ReadHeader(*slice);
      tables.has_order |= header.order_bytes > 0;
      tables.all.push_back({std::move(slice), std::move(header)});
    }
    if (begin != source.size())
      source.Reject(source.size() - begin, " bytes follow its end");
    FileHeader& whole = tables.header = tables.all[0].header;
    for (size_t i = 1; i < tables.all.size(); ++i) {
      if (!Merge(tables.all[i].header, whole))
        source.Reject("its shards are of different tables");
    }
    tables.own_rows = whole.rows / (count == shard.count ? 1 : shard.count);
    // Totals that cannot be divided stay with the first shard.
    if (count != shard.count && shard.index > 0)
      whole.progress.admissions = whole.progress.evictions = 0;
    return tables;
  }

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
