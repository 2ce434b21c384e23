#include "sanitize/address/mutate_file.h"

#include <cstring>
#include <vector>

#include "kernels/base/memory.h"
#include "kernels/format/records.h"
#include "sanitize/address/mutate_bytes.h"
#include "sanitize/address/mutate_message.h"
#include "sanitize/common/saved.h"
#include "sanitize/common/schema.h"

namespace carls::sanitize {
namespace {

using Records = std::vector<std::string>;

// As docs/file-format.md has them.
enum Place { kMagicRecord, kHeaderRecord, kExtensionRecord };
constexpr size_t kVersionOffset = 12;
constexpr size_t kNameLengthOffset = 56;
constexpr size_t kNameOffset = 64;
constexpr size_t kSectionSizesOffset = 24;

// Of several files in a row, all but the first become one record.
Records Split(const std::string& file) {
  const StringSource source(file);
  Records records;
  for (uint64_t offset = 0; offset < source.size();) {
    const uint64_t start = offset;
    const absl::StatusOr<std::string> record = ReadNext(source, offset);
    Expect(record.ok() || start > 0, "a valid file starts with a record");
    records.push_back(record.value_or(file.substr(start)));
    if (!record.ok()) break;
  }
  return records;
}

std::string Join(const Records& records) {
  std::string file;
  const auto append = [&](absl::string_view bytes) {
    file.append(bytes);
    return absl::OkStatus();
  };
  RecordWriter writer(append, {});
  for (const std::string& record : records) ExpectOk(writer.Write({record}));
  return file;
}

uint64_t NumberAt(const std::string& record, size_t offset) {
  uint64_t number;
  std::memcpy(&number, record.data() + offset, sizeof(number));
  return number;
}

void MutateConfig(std::string& header, Dice& dice) {
  const size_t start = kNameOffset + NumberAt(header, kNameLengthOffset);
  std::string config = header.substr(start);
  MutateMessage(kConfigType, config, dice);
  header.replace(start, std::string::npos, config);
}

// Changes a section that is one record, and declares its new size.
void MutateSection(Records& records, Dice& dice) {
  const size_t section =
      dice.Below((records[kExtensionRecord].size() - kSectionSizesOffset) /
                 sizeof(uint64_t));
  const size_t offset = kSectionSizesOffset + section * sizeof(uint64_t);
  std::string& extension = records[kExtensionRecord];
  const uint64_t declared = NumberAt(extension, offset);
  for (size_t i = kExtensionRecord + 1; i < records.size(); ++i) {
    if (records[i].size() != declared) continue;
    MutateBytes(records[i], dice);
    const uint64_t size = records[i].size();
    extension.replace(offset, sizeof(size), BytesOf(&size));
    return;
  }
}

void ToVersion1(Records& records) {
  records[kMagicRecord][kVersionOffset] = 1;
  records.erase(records.begin() + kExtensionRecord);
}

}  // namespace

std::string MutateRecordBytes(const std::string& file, Dice& dice) {
  Records records = Split(file);
  MutateBytes(dice.Among(records), dice);
  return Join(records);
}

std::string MutateRecords(const std::string& file, Dice& dice) {
  Records records = Split(file);
  // A table's layout holds for the first change.
  const bool is_table = records[kMagicRecord].rfind("CARLS table", 0) == 0;
  const size_t kind = is_table ? dice.Below(16) : 16;
  if (kind == 0) ToVersion1(records);
  if (kind == 1 || kind == 2) MutateConfig(records[kHeaderRecord], dice);
  if (kind == 3 || kind == 4) MutateSection(records, dice);
  for (bool more = kind > 4 || dice.OneIn(2); more; more = dice.OneIn(4)) {
    if (records.empty() || dice.OneIn(16)) {
      MutateOrder(records, dice);
    } else {
      MutateBytes(dice.Among(records), dice);
    }
  }
  return Join(records);
}

}  // namespace carls::sanitize
