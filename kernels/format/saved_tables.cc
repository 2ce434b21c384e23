#include "kernels/format/saved_tables.h"

#include "absl/strings/match.h"
#include "kernels/base/status.h"

namespace carls {
namespace {

constexpr absl::string_view kIndexMagic = "CARLS shards\n";
constexpr uint32_t kIndexVersion = 1;

}  // namespace

absl::Status WriteIndex(const ShardIndex& index, ByteSink sink) {
  RecordWriter writer(sink, {});
  const uint32_t count = index.entries.size();
  CARLS_RETURN_IF_ERROR(
      writer.Write({kIndexMagic, BytesOf(&kIndexVersion), BytesOf(&count)}));
  for (const auto& [size, file] : index.entries)
    CARLS_RETURN_IF_ERROR(writer.Write({BytesOf(&size), file}));
  return absl::OkStatus();
}

absl::StatusOr<std::optional<ShardIndex>> ReadIndex(const ByteSource& source) {
  CARLS_ASSIGN_OR_RETURN(const bool is_index,
                         StartsWithMagic(source, kIndexMagic));
  if (!is_index) return std::nullopt;
  const absl::Status impossible =
      source.Damaged("its index of shards is impossible");
  ShardIndex index;
  CARLS_ASSIGN_OR_RETURN(std::string record, ReadNext(source, index.end));
  absl::string_view bytes = absl::ClippedSubstr(record, kIndexMagic.size());
  uint32_t version, count;
  if (!Take(bytes, version) || version == 0) return impossible;
  CARLS_RETURN_IF_ERROR(CheckVersion(source, version, kIndexVersion));
  if (!Take(bytes, count) || count < 1 || count > kMaxShards) return impossible;
  index.entries.resize(count);
  for (auto& [size, file] : index.entries) {
    CARLS_ASSIGN_OR_RETURN(record, ReadNext(source, index.end));
    if (bytes = record; !Take(bytes, size) || absl::StrContains(bytes, '/'))
      return impossible;
    file = bytes;
  }
  return index;
}

absl::StatusOr<SavedTables> SavedTables::Open(const ByteSource& source,
                                              Shard shard) {
  CARLS_ASSIGN_OR_RETURN(const std::optional<ShardIndex> found,
                         ReadIndex(source));
  const ShardIndex index = found.value_or(ShardIndex{{{source.size(), ""}}});
  const int64_t count = index.entries.size();
  SavedTables tables;
  uint64_t begin = index.end;
  for (int64_t i = 0; i < count; begin += index.entries[i++].size) {
    const uint64_t size = index.entries[i].size;
    if (size > source.size() - begin)
      return source.Damaged(absl::StrCat("it is cut short, in shard ", i));
    if (count == shard.count && i != shard.index) continue;
    auto slice =
        SliceOf(source, begin, size,
                found ? absl::StrCat("Shard ", i, " of ", source.name())
                      : source.name());
    CARLS_ASSIGN_OR_RETURN(FileHeader header, ReadHeader(*slice));
    tables.all_.push_back({std::move(slice), std::move(header)});
  }
  if (begin != source.size())
    return source.Damaged(
        absl::StrCat(source.size() - begin, " bytes follow its end"));
  CARLS_RETURN_IF_ERROR(tables.Merge(source));
  tables.own_rows_ =
      tables.header_.rows / (count == shard.count ? 1 : shard.count);
  // Totals that cannot be divided stay with the first shard.
  if (count != shard.count && shard.index > 0)
    tables.header_.progress.admissions = tables.header_.progress.evictions = 0;
  return tables;
}

absl::Status SavedTables::Merge(const ByteSource& source) {
  header_ = all_[0].header;
  Progress& progress = header_.progress;
  const auto add = [](int64_t& sum, int64_t more) {
    sum += std::min(more, kLargestCount - sum);
  };
  for (const Saved& saved : absl::MakeConstSpan(all_).subspan(1)) {
    const FileHeader& next = saved.header;
    if (next.dim != header_.dim || next.key_type != header_.key_type ||
        next.rule != header_.rule || next.bias != header_.bias || next.base)
      return source.Damaged("its shards are of different tables");
    header_.rows += next.rows;
    header_.client.waiting += next.client.waiting;
    progress.step = std::max(progress.step, next.progress.step);
    progress.clock = std::max(progress.clock, next.progress.clock);
    progress.training_draws =
        std::max(progress.training_draws, next.progress.training_draws);
    progress.inference_draws =
        std::max(progress.inference_draws, next.progress.inference_draws);
    add(progress.admissions, next.progress.admissions);
    add(progress.evictions, next.progress.evictions);
  }
  return absl::OkStatus();
}

}  // namespace carls
