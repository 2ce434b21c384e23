#include "kernels/table/table_writer.h"

#include <string>
#include <vector>

#include "kernels/table/limits.h"
#include "kernels/table/row_pieces.h"
#include "kernels/table/status.h"

namespace carls {

namespace {

// About a block's size: it is checked while it is still in cache.
constexpr size_t kBlockBytes = 2 << 20;

}  // namespace

absl::Status WriteTable(const TableOptions& options, const Progress& progress,
                        const ClientState& client, const Rows& rows,
                        const Sketch* sketch, ByteSink sink,
                        const Threads& threads) {
  RecordWriter writer(sink, threads);
  const std::vector<RowId> order = rows.OrderOfUse();
  const std::string counters = sketch ? sketch->Pack() : "";
  CARLS_RETURN_IF_ERROR(WriteHeader(
      {rows.size(), options.dim, options.key_type, options.optimizer.rule,
       progress, options.name, options.config, client,
       order.size() * sizeof(RowId), counters.size()},
      writer));
  const size_t row_bytes = sizeof(int64_t) + sizeof(uint32_t) +
                           sizeof(float) * (rows.dim() + rows.slot_floats());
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
    CARLS_RETURN_IF_ERROR(writer.Write(Pieces<absl::string_view>(
        begin, end, rows.dim(), [&](RowId row) { return rows.values(row); })));
    CARLS_RETURN_IF_ERROR(writer.Write(
        Pieces<absl::string_view>(begin, end, rows.slot_floats(),
                                  [&](RowId row) { return rows.slots(row); })));
  }
  CARLS_RETURN_IF_ERROR(
      writer.WriteSection(BytesOf(order.data(), order.size())));
  return writer.WriteSection(counters);
}

}  // namespace carls
