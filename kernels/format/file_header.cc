#include "kernels/format/file_header.h"

namespace carls {
namespace {

constexpr absl::string_view kMagic = "CARLS table\n";

// Moves numbers to a record or from it, so that one function describes the
// record for its writer and its reader.
struct Numbers {
  template <class Stored, class T>
  void Carry(T& value) {
    Stored number = static_cast<Stored>(value);
    if (!unread) written.append(BytesOf(&number));
    if (unread && Require(Take(*unread, number)))
      value = static_cast<T>(number);
  }
  // A reader refuses a number outside this range.
  template <class Stored, class T>
  void Carry(T& value, std::decay_t<T> low, std::decay_t<T> high) {
    Stored number = static_cast<Stored>(value);
    Carry<Stored>(number);
    if (Require(number >= Stored(low) && number <= Stored(high)))
      value = static_cast<T>(number);
  }
  bool Require(bool holds) { return ok &= holds; }

  std::optional<absl::string_view> unread = {};  // Without it, it writes.
  std::string written = {};
  bool ok = true;
};

// The start of the header record. The name and the config follow.
void CarryStart(Numbers& numbers, FileHeader& header, uint64_t& name_bytes) {
  Progress& progress = header.progress;
  numbers.Carry<int64_t>(header.rows, 0, kMaxRows);
  numbers.Carry<int64_t>(progress.step, 0, kLargestCount);
  numbers.Carry<uint64_t>(progress.seed);
  numbers.Carry<uint64_t>(progress.training_draws);
  numbers.Carry<uint64_t>(progress.inference_draws);
  numbers.Carry<uint32_t>(header.dim, 1, kMaxDim);
  numbers.Carry<uint32_t>(header.key_type, {}, KeyType::kInt64);
  numbers.Carry<uint32_t>(header.rule, {}, Optimizer::Rule::kLast);
  numbers.Carry<float>(progress.learning_rate);
  numbers.Require(IsPositive(progress.learning_rate));
  numbers.Carry<uint64_t>(name_bytes);
}

// The record after the header, from version 2 on.
void CarryExtension(Numbers& numbers, FileHeader& header,
                    uint64_t& waiting_bytes) {
  Progress& progress = header.progress;
  // A clock or a rows_after of -1 stands for none, as a temperature of 0 does.
  int64_t clock = progress.clock.value_or(-1);
  FileHeader::Base base = header.base.value_or(FileHeader::Base{0, -1});
  double temperature = header.bias ? progress.temperature : 0;
  numbers.Carry<int64_t>(progress.admissions, 0, kLargestCount);
  numbers.Carry<int64_t>(progress.evictions, 0, kLargestCount);
  numbers.Carry<uint64_t>(header.client.auto_apply, false, true);
  numbers.Carry<uint64_t>(waiting_bytes);
  numbers.Carry<uint64_t>(header.order_bytes);
  numbers.Carry<uint64_t>(header.sketch_bytes);
  if (header.version >= 3) numbers.Carry<uint64_t>(header.tag_bytes);
  if (header.version >= 4) {
    numbers.Carry<int64_t>(clock, -1, kMaxClock);
    numbers.Carry<int64_t>(header.mark);
    numbers.Carry<int64_t>(base.mark);
    numbers.Carry<int64_t>(base.rows_after, -1, kMaxRows);
  }
  if (header.version >= 5) {
    numbers.Carry<uint64_t>(header.value_type, {}, ValueType::kLast);
    numbers.Carry<int64_t>(header.sketch_size);
    numbers.Require(IsSketchSize(header.sketch_size));
  }
  if (header.version >= 6) {
    numbers.Carry<uint64_t>(progress.cosine, false, true);
    numbers.Carry<int64_t>(base.noted_rows, 0,
                           std::max<int64_t>(base.rows_after - header.rows, 0));
  }
  if (header.version >= 7) numbers.Carry<double>(temperature);
  if (clock >= 0) progress.clock = clock;
  if (base.rows_after >= 0) header.base = base;
  header.bias = temperature != 0;
  if (header.bias && numbers.Require(IsPositive(temperature)))
    progress.temperature = temperature;
  // Only a save of changes has a part of the order.
  const uint64_t order = header.order_bytes;
  const uint64_t whole = header.numbered_rows() * sizeof(RowId);
  numbers.Require(header.base ? order <= whole && order % sizeof(RowId) == 0
                              : order == 0 || order == whole);
}

}  // namespace

void WriteHeader(FileHeader header, RecordWriter& writer) {
  Progress& progress = header.progress;
  for (auto* count :
       {&progress.step, &progress.admissions, &progress.evictions})
    *count = SavedCount(*count);
  header.version = kFormatVersion - !header.bias;
  uint64_t name_bytes = header.name.size();
  uint64_t waiting_bytes = header.client.waiting.size();
  Numbers start, extension;
  CarryStart(start, header, name_bytes);
  CarryExtension(extension, header, waiting_bytes);
  writer.Write({kMagic, BytesOf(&header.version)});
  writer.Chain();
  writer.Write({start.written, header.name, header.config});
  writer.Write({extension.written});
  writer.WriteSection(header.client.waiting);
}

FileHeader ReadHeader(const ByteSource& source) {
  if (!StartsWithMagic(source, kMagic))
    source.Reject("it does not start as one does");
  FileHeader header = {};
  const Opening first = ReadOpening(source, header.end, kMagic, kFormatVersion);
  if (!first.rest.empty()) source.Reject("it has no format version");
  header.version = first.version;

  uint64_t name_bytes = 0, waiting_bytes = 0;
  std::string record = ReadNext(source, header.end);
  Numbers start = {record};
  CarryStart(start, header, name_bytes);
  if (!start.ok || name_bytes > start.unread->size())
    source.Reject("its header is impossible");
  header.name = start.unread->substr(0, name_bytes);
  header.config = start.unread->substr(name_bytes);
  if (header.version >= 2) {
    record = ReadNext(source, header.end);
    Numbers extension = {record};
    CarryExtension(extension, header, waiting_bytes);
    if (!extension.ok || !extension.unread->empty())
      source.Reject("its header is impossible");
  }
  header.client.waiting = ReadSection(source, header.end, waiting_bytes);
  if (header.rows * header.RowBytes() > source.size()) {
    source.Reject("it is cut short: ", source.size(), " bytes cannot hold ",
                  header.rows, " rows");
  }
  return header;
}

void CheckFit(const ByteSource& source, const FileHeader& header,
              const TableOptions& options, bool optimizer_state) {
  const auto mismatch = [&](absl::string_view saved, absl::string_view own,
                            absl::string_view advice = "") {
    Refuse(source.name(), " has ", saved, ", but table \"", options.name,
           "\" has ", own, ".", advice);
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
    mismatch(absl::StrCat("dim ", header.dim),
             absl::StrCat("dim ", options.dim));
  if (header.bias != options.bias)
    header.bias ? mismatch("biases", "none") : mismatch("no biases", "them");
  if (header.key_type != options.key_type)
    mismatch(keys(header.key_type), keys(options.key_type));
  if (optimizer_state && header.rule != options.optimizer.rule) {
    mismatch(slots(header.rule), slots(options.optimizer.rule),
             " Restore with optimizer_state=False to take the rows alone.");
  }
}

}  // namespace carls
