#include "kernels/format/file_header.h"

#include "kernels/base/status.h"

namespace carls {
namespace {

constexpr absl::string_view kMagic = "CARLS table\n";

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

// The record after the header, from version 2 on.
struct Extension {
  int64_t admissions;
  int64_t evictions;
  uint64_t auto_apply;
  uint64_t waiting_bytes;
  uint64_t order_bytes;
  uint64_t sketch_bytes;
  uint64_t tag_bytes;  // From version 3 on.
  // From version 4 on. The first and the last may be -1, for none.
  int64_t clock = -1;
  int64_t mark = 0;
  int64_t base_mark = 0;
  int64_t rows_after = -1;
  // From version 5 on.
  uint64_t value_type = 0;
  int64_t sketch_size = kDefaultSketchBytes;
  // From version 6 on.
  uint64_t cosine = 0;
  uint64_t noted_rows = 0;
  double temperature = 0;  // From version 7 on. It is 0 without biases.
};

size_t ExtensionBytes(uint32_t version) {
  return version < 3   ? offsetof(Extension, tag_bytes)
         : version < 4 ? offsetof(Extension, clock)
         : version < 5 ? offsetof(Extension, value_type)
         : version < 6 ? offsetof(Extension, cosine)
         : version < 7 ? offsetof(Extension, temperature)
                       : sizeof(Extension);
}

absl::Status ReadExtension(const ByteSource& source, uint32_t version,
                           uint64_t& offset, FileHeader& header) {
  CARLS_ASSIGN_OR_RETURN(const std::string bytes, ReadNext(source, offset));
  Extension extension = {};
  bytes.copy(reinterpret_cast<char*>(&extension), sizeof(extension));
  const uint64_t whole_order =
      (header.rows + extension.noted_rows) * sizeof(RowId);
  const auto is_count = [](int64_t n) { return n >= 0 && n <= kLargestCount; };
  if (bytes.size() != ExtensionBytes(version) ||
      !is_count(extension.admissions) || !is_count(extension.evictions) ||
      extension.auto_apply > 1 || extension.cosine > 1 ||
      extension.clock < -1 || extension.clock > kMaxClock ||
      extension.rows_after < -1 || extension.rows_after > kMaxRows ||
      extension.noted_rows > static_cast<uint64_t>(std::max<int64_t>(
                                 extension.rows_after - header.rows, 0)) ||
      extension.value_type > static_cast<uint64_t>(ValueType::kLast) ||
      !IsSketchSize(extension.sketch_size) ||
      (extension.temperature != 0 &&
       !CheckPositive("", extension.temperature).ok()) ||
      extension.order_bytes % sizeof(RowId) != 0 ||
      extension.order_bytes > whole_order ||
      (extension.rows_after < 0 && extension.order_bytes != 0 &&
       extension.order_bytes != whole_order)) {
    return source.Damaged("its header is impossible");
  }
  header.progress.admissions = extension.admissions;
  header.progress.evictions = extension.evictions;
  if (extension.clock >= 0) header.progress.clock = extension.clock;
  header.progress.cosine = extension.cosine;
  header.bias = extension.temperature != 0;
  if (header.bias) header.progress.temperature = extension.temperature;
  header.mark = extension.mark;
  header.value_type = static_cast<ValueType>(extension.value_type);
  header.sketch_size = extension.sketch_size;
  if (extension.rows_after >= 0)
    header.base = {extension.base_mark, extension.rows_after,
                   static_cast<int64_t>(extension.noted_rows)};
  header.order_bytes = extension.order_bytes;
  header.sketch_bytes = extension.sketch_bytes;
  header.tag_bytes = extension.tag_bytes;
  header.client.auto_apply = extension.auto_apply;
  CARLS_ASSIGN_OR_RETURN(header.client.waiting,
                         ReadSection(source, offset, extension.waiting_bytes));
  return absl::OkStatus();
}

}  // namespace

absl::Status WriteHeader(const FileHeader& header, RecordWriter& writer) {
  const Progress& progress = header.progress;
  const uint32_t version = kFormatVersion - !header.bias;
  CARLS_RETURN_IF_ERROR(writer.Write({kMagic, BytesOf(&version)}));
  writer.Chain();
  const FixedHeader fixed = {header.rows,
                             SavedCount(progress.step),
                             progress.seed,
                             progress.training_draws,
                             progress.inference_draws,
                             static_cast<uint32_t>(header.dim),
                             static_cast<uint32_t>(header.key_type),
                             static_cast<uint32_t>(header.rule),
                             progress.learning_rate,
                             header.name.size()};
  CARLS_RETURN_IF_ERROR(
      writer.Write({BytesOf(&fixed), header.name, header.config}));
  const Extension extension = {
      SavedCount(progress.admissions),
      SavedCount(progress.evictions),
      header.client.auto_apply,
      header.client.waiting.size(),
      header.order_bytes,
      header.sketch_bytes,
      header.tag_bytes,
      progress.clock.value_or(-1),
      header.mark,
      header.base ? header.base->mark : 0,
      header.base ? header.base->rows_after : -1,
      static_cast<uint64_t>(header.value_type),
      header.sketch_size,
      progress.cosine,
      static_cast<uint64_t>(header.numbered_rows() - header.rows),
      progress.temperature};
  CARLS_RETURN_IF_ERROR(
      writer.Write({BytesOf(&extension).substr(0, ExtensionBytes(version))}));
  return writer.WriteSection(header.client.waiting);
}

absl::StatusOr<FileHeader> ReadHeader(const ByteSource& source) {
  CARLS_ASSIGN_OR_RETURN(const bool is_table, StartsWithMagic(source, kMagic));
  if (!is_table) return source.Damaged("it does not start as one does");
  uint64_t offset = 0;
  CARLS_ASSIGN_OR_RETURN(const Opening first,
                         ReadOpening(source, offset, kMagic, kFormatVersion));
  if (!first.rest.empty()) return source.Damaged("it has no format version");
  const uint32_t version = first.version;

  CARLS_ASSIGN_OR_RETURN(const std::string bytes, ReadNext(source, offset));
  FixedHeader fixed = {};
  if (absl::string_view rest = bytes;
      !Take(rest, fixed) || fixed.dim < 1 || fixed.dim > kMaxDim ||
      fixed.rows < 0 || fixed.rows > kMaxRows || fixed.step < 0 ||
      fixed.step > kLargestCount ||
      fixed.key_type > static_cast<uint32_t>(KeyType::kInt64) ||
      fixed.rule > static_cast<uint32_t>(Optimizer::Rule::kLast) ||
      !Check(Optimizer{{}, fixed.learning_rate}).ok() ||
      fixed.name_bytes > rest.size()) {
    return source.Damaged("its header is impossible");
  }
  FileHeader header = {fixed.rows,
                       fixed.dim,
                       static_cast<KeyType>(fixed.key_type),
                       static_cast<Optimizer::Rule>(fixed.rule),
                       {fixed.seed, fixed.training_draws, fixed.inference_draws,
                        fixed.step, fixed.learning_rate},
                       bytes.substr(sizeof(fixed), fixed.name_bytes),
                       bytes.substr(sizeof(fixed) + fixed.name_bytes)};
  if (version >= 2)
    CARLS_RETURN_IF_ERROR(ReadExtension(source, version, offset, header));
  if (header.rows * header.RowBytes() > source.size()) {
    return source.Damaged(absl::StrCat("it is cut short: ", source.size(),
                                       " bytes cannot hold ", header.rows,
                                       " rows"));
  }
  header.version = version;
  header.end = offset;
  return header;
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
    constexpr const char* kByRule[] = {
        "no slots", "the slot \"accumulator\"",
        "the row-wise slot \"accumulator\"", "the slots \"m\" and \"v\"",
        "the slots \"accumulator\" and \"linear\""};
    return kByRule[static_cast<int>(rule)];
  };
  if (header.dim != options.dim)
    return mismatch(absl::StrCat("dim ", header.dim),
                    absl::StrCat("dim ", options.dim));
  if (header.bias != options.bias)
    return header.bias ? mismatch("biases", "none")
                       : mismatch("no biases", "them");
  if (header.key_type != options.key_type)
    return mismatch(keys(header.key_type), keys(options.key_type));
  if (optimizer_state && header.rule != options.optimizer.rule) {
    return mismatch(
        slots(header.rule), slots(options.optimizer.rule),
        " Restore with optimizer_state=False to take the rows alone.");
  }
  return absl::OkStatus();
}

}  // namespace carls
