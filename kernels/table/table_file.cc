#include "kernels/table/table_file.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/simd/vectors.h"
#include "kernels/table/limits.h"
#include "kernels/table/status.h"

namespace carls {
namespace {

constexpr absl::string_view kMagic = "CARLS table\n";
// About a block's size: it is checked while it is still in cache.
constexpr size_t kBlockBytes = 2 << 20;
// Leaves room to go on counting.
constexpr int64_t kLargestCount = int64_t{1} << 62;

// The start of the header record. The name and the config follow.
struct FixedHeader {
  int64_t rows;
  int64_t step;
  uint64_t seed;
  uint64_t training_draws;
  uint64_t inference_draws;
  uint32_t dim;
  uint32_t key_type;
  uint32_t rule;
  float learning_rate;
  uint64_t name_bytes;
};
static_assert(sizeof(FixedHeader) == 64);

size_t SlotFloats(const FileHeader& header) {
  return Optimizer{header.rule}.SlotFloats(header.dim);
}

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

// Moves `offset` past the record that it returns.
absl::StatusOr<Record> NextRecord(const ByteSource& source, uint64_t& offset) {
  CARLS_ASSIGN_OR_RETURN(const Record record, Record::At(source, offset));
  offset = record.end();
  return record;
}

absl::StatusOr<std::string> ReadNext(const ByteSource& source,
                                     uint64_t& offset) {
  CARLS_ASSIGN_OR_RETURN(const Record record, NextRecord(source, offset));
  return record.Read();
}

absl::Status CheckVersion(const ByteSource& source, uint64_t& offset) {
  std::string start(
      std::min<uint64_t>(source.size(), sizeof(uint64_t) + kMagic.size()), 0);
  CARLS_RETURN_IF_ERROR(source.Read(0, absl::MakeSpan(start)));
  if (!absl::EndsWith(start, kMagic))
    return source.Damaged("it does not start as one does");
  CARLS_ASSIGN_OR_RETURN(const std::string first, ReadNext(source, offset));
  uint32_t version = 0;
  if (first.size() == kMagic.size() + sizeof(version)) {
    std::memcpy(&version, &first[kMagic.size()], sizeof(version));
  }
  if (version == 0) return source.Damaged("it has no format version");
  if (version <= kFormatVersion) return absl::OkStatus();
  return absl::UnimplementedError(
      absl::StrCat(source.name(), " has format version ", version,
                   ", which is newer than version ", kFormatVersion,
                   " that this release reads. Upgrade carls-ops."));
}

absl::StatusOr<FileHeader> ReadHeader(const ByteSource& source,
                                      uint64_t& offset) {
  CARLS_RETURN_IF_ERROR(CheckVersion(source, offset));
  CARLS_ASSIGN_OR_RETURN(const std::string bytes, ReadNext(source, offset));
  FixedHeader fixed = {};
  if (bytes.size() >= sizeof(fixed))
    std::memcpy(&fixed, bytes.data(), sizeof(fixed));
  if (fixed.dim < 1 || fixed.dim > kMaxDim || fixed.rows < 0 ||
      fixed.rows > kMaxRows || fixed.step < 0 || fixed.step > kLargestCount ||
      fixed.key_type > static_cast<uint32_t>(KeyType::kInt64) ||
      fixed.rule > static_cast<uint32_t>(Optimizer::Rule::kAdagrad) ||
      !Check(Optimizer{{}, fixed.learning_rate}).ok() ||
      fixed.name_bytes > bytes.size() - sizeof(fixed)) {
    return source.Damaged("its header is impossible");
  }
  const FileHeader header = {
      fixed.rows,
      fixed.dim,
      static_cast<KeyType>(fixed.key_type),
      static_cast<Optimizer::Rule>(fixed.rule),
      {fixed.seed, fixed.training_draws, fixed.inference_draws, fixed.step,
       fixed.learning_rate},
      bytes.substr(sizeof(fixed), fixed.name_bytes),
      bytes.substr(sizeof(fixed) + fixed.name_bytes)};
  if (header.rows * (header.dim + SlotFloats(header)) * sizeof(float) >
      source.size()) {
    return source.Damaged(absl::StrCat("it is cut short: ", source.size(),
                                       " bytes cannot hold ", header.rows,
                                       " rows"));
  }
  return header;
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

// Walks from `offset` to the end of the file, and hands each block's keys on.
absl::StatusOr<std::vector<Block>> ReadKeys(const ByteSource& source,
                                            const FileHeader& header,
                                            uint64_t offset, TakeKeys take) {
  std::vector<Block> blocks;
  for (size_t begin = 0; begin < static_cast<size_t>(header.rows);
       begin = blocks.back().end) {
    CARLS_ASSIGN_OR_RETURN(const std::string keys, ReadNext(source, offset));
    CARLS_ASSIGN_OR_RETURN(const Record values, NextRecord(source, offset));
    CARLS_ASSIGN_OR_RETURN(const Record slots, NextRecord(source, offset));
    const size_t count = values.length() / sizeof(float) / header.dim;
    if (count == 0 || count > header.rows - begin ||
        values.length() != count * header.dim * sizeof(float) ||
        slots.length() != count * SlotFloats(header) * sizeof(float)) {
      return source.Damaged(
          absl::StrCat("the block at row ", begin, " has the wrong size"));
    }
    CARLS_RETURN_IF_ERROR(
        ParseKeys(source, keys, count, header.key_type, take));
    blocks.push_back({begin, begin + count, values, slots});
  }
  if (offset == source.size()) return blocks;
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

// Returns the largest magnitude read.
absl::StatusOr<double> ReadFloats(const ByteSource& source,
                                  const Record& record,
                                  const std::vector<absl::Span<char>>& pieces,
                                  bool are_squares) {
  CARLS_RETURN_IF_ERROR(record.ReadInto(pieces));
  double largest = 0;
  for (absl::Span<char> piece : pieces) {
    const auto* floats = reinterpret_cast<const float*>(piece.data());
    const size_t count = piece.size() / sizeof(float);
    const float magnitude = simd::MaxAbs(floats, count);
    if (!std::isfinite(magnitude) ||
        (are_squares && std::count_if(floats, floats + count,
                                      [](float x) { return x < 0; }) > 0)) {
      return source.Damaged("it holds a value that no table can");
    }
    largest = std::max<double>(largest, magnitude);
  }
  return largest;
}

absl::Status CheckFit(const ByteSource& source, const FileHeader& header,
                      const TableOptions& options, bool optimizer_state) {
  const auto mismatch = [&](absl::string_view saved, absl::string_view own,
                            absl::string_view advice = "") {
    return absl::InvalidArgumentError(
        absl::StrCat(source.name(), " has ", saved, ", but table \"",
                     options.name, "\" has ", own, ".", advice));
  };
  const auto keys = [](KeyType type) {
    return type == KeyType::kString ? "string keys" : "int64 keys";
  };
  const auto slots = [](Optimizer::Rule rule) {
    return rule == Optimizer::Rule::kSgd ? "no slots"
                                         : "the slot \"accumulator\"";
  };
  if (header.dim != options.dim)
    return mismatch(absl::StrCat("dim ", header.dim),
                    absl::StrCat("dim ", options.dim));
  if (header.key_type != options.key_type)
    return mismatch(keys(header.key_type), keys(options.key_type));
  if (optimizer_state && header.rule != options.optimizer.rule) {
    return mismatch(
        slots(header.rule), slots(options.optimizer.rule),
        " Restore with optimizer_state=False to take the rows alone.");
  }
  return absl::OkStatus();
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

}  // namespace

absl::Status WriteTable(const TableOptions& options, const Progress& progress,
                        const Rows& rows, ByteSink sink,
                        const Threads& threads) {
  RecordWriter writer(sink, threads);
  CARLS_RETURN_IF_ERROR(writer.Write({kMagic, BytesOf(&kFormatVersion)}));
  const FixedHeader fixed = {rows.size(),
                             progress.step,
                             progress.seed,
                             progress.training_draws,
                             progress.inference_draws,
                             static_cast<uint32_t>(options.dim),
                             static_cast<uint32_t>(options.key_type),
                             static_cast<uint32_t>(options.optimizer.rule),
                             progress.learning_rate,
                             options.name.size()};
  CARLS_RETURN_IF_ERROR(
      writer.Write({BytesOf(&fixed), options.name, options.config}));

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
  return absl::OkStatus();
}

absl::StatusOr<FileHeader> InspectTable(const ByteSource& source, bool verify,
                                        const Threads& threads) {
  uint64_t offset = 0;
  CARLS_ASSIGN_OR_RETURN(FileHeader header, ReadHeader(source, offset));
  if (!verify) return header;
  CARLS_ASSIGN_OR_RETURN(const auto blocks,
                         ReadKeys(source, header, offset,
                                  [](Keys, auto) { return absl::OkStatus(); }));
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
  uint64_t offset = 0;
  CARLS_ASSIGN_OR_RETURN(const FileHeader header, ReadHeader(source, offset));
  CARLS_RETURN_IF_ERROR(CheckFit(source, header, options, optimizer_state));
  const size_t dim = options.dim;
  const size_t slot_floats = options.optimizer.SlotFloats(dim);
  CARLS_RETURN_IF_ERROR(
      CheckMemory(Rows::BytesFor(header.rows, dim + slot_floats),
                  absl::StrCat("Loading ", source.name())));
  auto rows = std::make_unique<Rows>(dim, slot_floats);
  CARLS_ASSIGN_OR_RETURN(
      const auto blocks,
      ReadKeys(source, header, offset,
               [&](Keys keys, absl::Span<const int64_t> counts) {
                 return AppendKeys(source, options, keys, counts, *rows);
               }));

  std::vector<Magnitudes> found(blocks.size());
  CARLS_RETURN_IF_ERROR(
      ForBlocks(blocks.size(), threads, [&](size_t i) -> absl::Status {
        const Block& block = blocks[i];
        const auto values = Pieces<absl::Span<char>>(
            block.begin, block.end, dim,
            [&](RowId row) { return rows->values(row); });
        CARLS_ASSIGN_OR_RETURN(found[i].values,
                               ReadFloats(source, block.values, values, false));
        if (optimizer_state) {
          const auto slots = Pieces<absl::Span<char>>(
              block.begin, block.end, slot_floats,
              [&](RowId row) { return rows->slots(row); });
          CARLS_ASSIGN_OR_RETURN(found[i].slots,
                                 ReadFloats(source, block.slots, slots, true));
          return absl::OkStatus();
        }
        for (size_t row = block.begin; row < block.end; ++row) {
          std::fill_n(rows->slots(row), slot_floats,
                      options.optimizer.initial_accumulator);
        }
        return block.slots.Read().status();  // Unused, but damage is damage.
      }));
  Magnitudes magnitudes = InitialMagnitudes(options);
  for (Magnitudes block : found) {
    magnitudes = {std::max(magnitudes.values, block.values),
                  std::max(magnitudes.slots, block.slots)};
  }
  return LoadedTable{header.progress, std::move(rows), magnitudes};
}

}  // namespace carls
