#include "kernels/table/table_file.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kernels/simd/vectors.h"
#include "kernels/table/limits.h"
#include "kernels/table/status.h"

namespace carls {
namespace {

// About a block's size: it is checked while it is still in cache.
constexpr size_t kBlockBytes = 2 << 20;
// Rows [begin, end) of an array with `width` floats a row, in as few pieces as
// they lie in.
template <class Piece, class RowStart>
std::vector<Piece> Pieces(size_t begin, size_t end, size_t width,
                          const RowStart& row_start) {
  std::vector<Piece> pieces;
  for (size_t row = begin, next; row < end && width > 0; row = next) {
    auto* start = row_start(row);
    for (next = row + 1;
         next < end && row_start(next) == start + (next - row) * width;)
      ++next;
    using Char = std::conditional_t<
        std::is_const_v<std::remove_pointer_t<decltype(start)>>, const char,
        char>;
    pieces.emplace_back(reinterpret_cast<Char*>(start),
                        (next - row) * width * sizeof(float));
  }
  return pieces;
}

// Consecutive rows. Their floats are read later, by many threads.
struct Block {
  size_t begin;
  size_t end;
  Record values;
  Record slots;
};

using TakeKeys = absl::FunctionRef<absl::Status(
    Keys keys, absl::Span<const int64_t> counts)>;

absl::Status ParseKeys(const ByteSource& source, absl::string_view bytes,
                       size_t count, KeyType type, TakeKeys take) {
  const absl::Status impossible =
      source.Damaged("a block of its keys is impossible");
  const size_t numbers = count * (sizeof(int64_t) + sizeof(uint32_t));
  if (bytes.size() < numbers) return impossible;
  std::vector<int64_t> counts(count);
  std::vector<uint32_t> lengths(count);
  std::memcpy(counts.data(), bytes.data(), count * sizeof(int64_t));
  std::memcpy(lengths.data(), bytes.data() + count * sizeof(int64_t),
              count * sizeof(uint32_t));
  bytes.remove_prefix(numbers);
  std::vector<Key> keys;
  if (!SplitKeys(bytes, lengths, type, keys) ||
      std::any_of(counts.begin(), counts.end(),
                  [](int64_t n) { return n < 0 || n > kLargestCount; })) {
    return impossible;
  }
  return take(keys, counts);
}

// All that follows the header, but for the keys.
struct Body {
  std::vector<Block> blocks;
  std::string order;
  std::string sketch;
};

// Walks to the end of the file, and hands each block's keys on.
absl::StatusOr<Body> ReadBody(const ByteSource& source,
                              const FileHeader& header, TakeKeys take) {
  uint64_t offset = header.end;
  Body body;
  std::vector<Block>& blocks = body.blocks;
  for (size_t begin = 0; begin < static_cast<size_t>(header.rows);
       begin = blocks.back().end) {
    CARLS_ASSIGN_OR_RETURN(const std::string keys, ReadNext(source, offset));
    CARLS_ASSIGN_OR_RETURN(const Record values, NextRecord(source, offset));
    CARLS_ASSIGN_OR_RETURN(const Record slots, NextRecord(source, offset));
    const size_t count = values.length() / sizeof(float) / header.dim;
    if (count == 0 || count > header.rows - begin ||
        values.length() != count * header.dim * sizeof(float) ||
        slots.length() != count * header.slot_floats() * sizeof(float)) {
      return source.Damaged(
          absl::StrCat("the block at row ", begin, " has the wrong size"));
    }
    CARLS_RETURN_IF_ERROR(
        ParseKeys(source, keys, count, header.key_type, take));
    blocks.push_back({begin, begin + count, values, slots});
  }
  CARLS_ASSIGN_OR_RETURN(body.order,
                         ReadSection(source, offset, header.order_bytes));
  CARLS_ASSIGN_OR_RETURN(body.sketch,
                         ReadSection(source, offset, header.sketch_bytes));
  if (offset == source.size()) return body;
  return source.Damaged(
      absl::StrCat(source.size() - offset, " bytes follow its end"));
}

absl::Status ForBlocks(size_t count, const Threads& threads,
                       absl::FunctionRef<absl::Status(size_t)> body) {
  std::vector<absl::Status> results(count);
  // Neighbours share huge pages, which two threads would wait on each other
  // for.
  threads.For(count, 8, [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) results[i] = body(i);
  });
  for (const absl::Status& result : results) CARLS_RETURN_IF_ERROR(result);
  return absl::OkStatus();
}

// Returns the largest magnitude read. Of each row of `width` floats, the last
// `squares` cannot be negative.
absl::StatusOr<double> ReadFloats(const ByteSource& source,
                                  const Record& record,
                                  const std::vector<absl::Span<char>>& pieces,
                                  size_t width, size_t squares) {
  CARLS_RETURN_IF_ERROR(record.ReadInto(pieces));
  double largest = 0;
  for (absl::Span<char> piece : pieces) {
    const auto* floats = reinterpret_cast<const float*>(piece.data());
    const size_t count = piece.size() / sizeof(float);
    const float magnitude = simd::MaxAbs(floats, count);
    size_t negative = 0;
    for (size_t end = width; squares > 0 && end <= count; end += width)
      negative += std::count_if(floats + end - squares, floats + end,
                                [](float x) { return x < 0; });
    if (!std::isfinite(magnitude) || negative > 0) {
      return source.Damaged("it holds a value that no table can");
    }
    largest = std::max<double>(largest, magnitude);
  }
  return largest;
}

absl::Status AppendKeys(const ByteSource& source, const TableOptions& options,
                        Keys keys, absl::Span<const int64_t> counts,
                        Rows& rows) {
  const Key padding = options.padding_key;
  if (std::find(keys.begin(), keys.end(), padding) != keys.end()) {
    return absl::InvalidArgumentError(absl::StrCat(
        source.name(), " has a row for the key ",
        options.key_type == KeyType::kInt64
            ? absl::StrCat(Int64Value(padding))
            : absl::StrCat("\"", absl::CHexEscape(padding), "\""),
        ", which is the padding key of table \"", options.name, "\"."));
  }
  const size_t first = rows.size();
  std::vector<RowId> added(keys.size(), kNoRow);
  rows.AppendMissing(keys, padding, added.data());
  if (rows.size() - first != keys.size())
    return source.Damaged("it holds a key twice");
  for (size_t i = 0; i < keys.size(); ++i) rows.set_count(first + i, counts[i]);
  return absl::OkStatus();
}

absl::Status RestoreOrder(const ByteSource& source, absl::string_view bytes,
                          Rows& rows) {
  std::vector<RowId> order(bytes.size() / sizeof(RowId));
  std::copy(bytes.begin(), bytes.end(), reinterpret_cast<char*>(order.data()));
  if (std::any_of(order.begin(), order.end(),
                  [&](RowId row) { return row < 0 || row >= rows.size(); }))
    return source.Damaged("the order of its rows' use is impossible");
  rows.Touch(order);
  return absl::OkStatus();
}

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
    std::vector<uint32_t> lengths;
    std::string keys;
    for (; end < rows.size() &&
           counts.size() * row_bytes + keys.size() < kBlockBytes;
         ++end) {
      counts.push_back(rows.count(end));
      lengths.push_back(rows.key(end).size());
      absl::StrAppend(&keys, rows.key(end));
    }
    CARLS_RETURN_IF_ERROR(
        writer.Write({BytesOf(counts.data(), counts.size()),
                      BytesOf(lengths.data(), lengths.size()), keys}));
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

absl::StatusOr<FileHeader> InspectTable(const ByteSource& source, bool verify,
                                        const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(FileHeader header, ReadHeader(source));
  if (!verify) return header;
  CARLS_ASSIGN_OR_RETURN(
      const Body body,
      ReadBody(source, header, [](Keys, auto) { return absl::OkStatus(); }));
  const std::vector<Block>& blocks = body.blocks;
  CARLS_RETURN_IF_ERROR(ForBlocks(blocks.size(), threads, [&](size_t i) {
    CARLS_RETURN_IF_ERROR(blocks[i].values.Read().status());
    return blocks[i].slots.Read().status();
  }));
  return header;
}

absl::StatusOr<LoadedTable> ReadTable(const ByteSource& source,
                                      const TableOptions& options,
                                      bool optimizer_state,
                                      const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(const FileHeader header, ReadHeader(source));
  CARLS_RETURN_IF_ERROR(CheckFit(source, header, options, optimizer_state));
  const size_t dim = options.dim;
  const size_t slot_floats = options.optimizer.SlotFloats(dim);
  CARLS_RETURN_IF_ERROR(
      CheckMemory(Rows::BytesFor(header.rows, dim + slot_floats),
                  absl::StrCat("Loading ", source.name())));
  auto rows = std::make_unique<Rows>(options);
  CARLS_ASSIGN_OR_RETURN(
      const Body body,
      ReadBody(source, header,
               [&](Keys keys, absl::Span<const int64_t> counts) {
                 return AppendKeys(source, options, keys, counts, *rows);
               }));

  CARLS_RETURN_IF_ERROR(RestoreOrder(source, body.order, *rows));
  auto sketch = options.min_count > 1 ? std::make_unique<Sketch>() : nullptr;
  if (sketch && !sketch->Unpack(body.sketch))
    return source.Damaged("its counts of keys without rows are impossible");

  const std::vector<Block>& blocks = body.blocks;
  std::vector<Magnitudes> found(blocks.size());
  CARLS_RETURN_IF_ERROR(
      ForBlocks(blocks.size(), threads, [&](size_t i) -> absl::Status {
        const Block& block = blocks[i];
        const auto values = Pieces<absl::Span<char>>(
            block.begin, block.end, dim,
            [&](RowId row) { return rows->values(row); });
        CARLS_ASSIGN_OR_RETURN(
            found[i].values, ReadFloats(source, block.values, values, dim, 0));
        if (optimizer_state) {
          const auto slots = Pieces<absl::Span<char>>(
              block.begin, block.end, slot_floats,
              [&](RowId row) { return rows->slots(row); });
          CARLS_ASSIGN_OR_RETURN(
              found[i].slots,
              ReadFloats(source, block.slots, slots, slot_floats,
                         options.optimizer.SquareFloats(dim)));
          return absl::OkStatus();
        }
        for (size_t row = block.begin; row < block.end; ++row) {
          std::fill_n(rows->slots(row), slot_floats,
                      options.optimizer.initial_accumulator);
        }
        return block.slots.Read().status();  // Unused, but damage is damage.
      }));
  Magnitudes magnitudes = InitialMagnitudes(options);
  for (Magnitudes block : found) magnitudes.Cover(block);
  return LoadedTable{header.progress, std::move(rows), std::move(sketch),
                     magnitudes};
}

}  // namespace carls
