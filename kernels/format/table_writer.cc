#include "kernels/format/table_writer.h"

#include <string>
#include <vector>

#include "kernels/base/limits.h"
#include "kernels/base/memory.h"
#include "kernels/base/status.h"
#include "kernels/format/saved_tags.h"
#include "kernels/rows/row_storage.h"

namespace carls {

namespace {

// About a block's size: it is checked while it is still in cache.
constexpr size_t kBlockBytes = 2 << 20;

}  // namespace

absl::Status WriteTable(const TableOptions& options, const Progress& progress,
                        const ClientState& client, const Rows& rows,
                        absl::Span<const RowId> order, const Sketch* sketch,
                        ByteSink sink, const Threads& threads) {
  RecordWriter writer(sink, threads);
  const std::string counters = sketch ? sketch->Pack() : "";
  const std::string tags = PackTags(rows.tags());
  CARLS_RETURN_IF_ERROR(WriteHeader(
      {rows.size(), options.dim, options.key_type, options.optimizer.rule,
       progress, options.name, options.config, client,
       order.size() * sizeof(RowId), counters.size(), tags.size()},
      writer));
  const size_t row_bytes = sizeof(int64_t) + sizeof(uint32_t) +
                           sizeof(float) * (rows.dim() + rows.state_floats());
  for (RowId begin = 0, end = 0; begin < rows.size(); begin = end) {
    std::vector<int64_t> counts;
    std::vector<Key> keys;
    for (size_t bytes = 0; end < rows.size() && bytes < kBlockBytes; ++end) {
      counts.push_back(SavedCount(rows.count(end)));
      bytes += row_bytes + keys.emplace_back(rows.key(end)).size();
    }
    const auto [lengths, joined] = JoinedKeys(keys);
    CARLS_RETURN_IF_ERROR(
        writer.Write({BytesOf(counts.data(), counts.size()),
                      BytesOf(lengths.data(), lengths.size()),
                      BytesOf(joined.data(), joined.size())}));
    for (const auto part : {RowStorage::kValues, RowStorage::kState})
      CARLS_RETURN_IF_ERROR(
          writer.Write(rows.storage().Bytes(part, begin, end)));
  }
  CARLS_RETURN_IF_ERROR(
      writer.WriteSection(BytesOf(order.data(), order.size())));
  CARLS_RETURN_IF_ERROR(writer.WriteSection(counters));
  return writer.WriteSection(tags);
}

}  // namespace carls
