#include "kernels/server/log_files.h"

#include <algorithm>
#include <filesystem>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "kernels/base/limits.h"
#include "kernels/base/memory.h"
#include "kernels/base/status.h"
#include "kernels/config/proto.h"

namespace carls {
namespace {

constexpr absl::string_view kMagic = "CARLS write\n";
constexpr uint32_t kVersion = 1;
constexpr char kEnding[] = ".log";

struct WholeEntry {
  LogEntry entry;
  absl::Cord rows;
  uint64_t end;
};

absl::StatusOr<WholeEntry> ReadEntry(const ByteSource& file, uint64_t offset) {
  CARLS_ASSIGN_OR_RETURN(const std::string first, ReadNext(file, offset));
  absl::string_view bytes = first;
  uint32_t version;
  if (!absl::ConsumePrefix(&bytes, kMagic) || !Take(bytes, version))
    return absl::DataLossError("");
  CARLS_RETURN_IF_ERROR(CheckVersion(file, version, kVersion));
  const auto message = Parse<pb::LogEntry>(absl::Cord(bytes));
  const auto ledger =
      message.ok() ? LedgerOf(message->ledger) : message.status();
  if (!ledger.ok()) return absl::DataLossError("");
  WholeEntry whole = {{message->table, *ledger, message->step_scale,
                       message->rate_factor.value_or(1), message->decay},
                      {},
                      offset};
  while (true) {
    CARLS_ASSIGN_OR_RETURN(std::string piece, ReadNext(file, whole.end));
    if (piece.empty()) return whole;
    whole.rows.Append(absl::string_view(piece));
  }
}

// A checksum covers its record's offset, so no key can pass for an entry.
absl::StatusOr<bool> HasEntryAfter(const ByteSource& file, uint64_t offset) {
  constexpr uint64_t kAtOnce = 1 << 20;
  for (++offset; offset + sizeof(uint64_t) < file.size(); offset += kAtOnce) {
    const uint64_t start = offset + sizeof(uint64_t);
    std::string bytes(std::min(kAtOnce + kMagic.size(), file.size() - start),
                      0);
    CARLS_RETURN_IF_ERROR(file.Read(start, absl::MakeSpan(bytes)));
    for (size_t at = 0; (at = bytes.find(kMagic, at)) != bytes.npos; ++at) {
      const absl::Status status = ReadEntry(file, offset + at).status();
      if (status.ok()) return true;
      if (!absl::IsDataLoss(status)) return status;
    }
  }
  return false;
}

}  // namespace

std::string LogPath(const std::string& directory, int64_t first) {
  return absl::StrFormat("%s/%020d%s", directory, first, kEnding);
}

absl::StatusOr<std::map<int64_t, std::string>> ListLog(
    const std::string& directory) {
  std::map<int64_t, std::string> paths;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(directory, error), end;
       !error && entry != end; entry.increment(error)) {
    const std::filesystem::path& path = entry->path();
    if (int64_t first; absl::SimpleAtoi(path.stem().string(), &first) &&
                       first > 0 && first <= kLargestCount &&
                       absl::EndsWith(path.string(), LogPath("", first)))
      paths[first] = path;
  }
  if (!error) return paths;
  return absl::ErrnoToStatus(error.value(),
                             absl::StrCat("Cannot list ", directory));
}

absl::Status WriteEntry(const LogEntry& entry,
                        absl::FunctionRef<absl::Status(ByteSink)> save,
                        uint64_t offset, ByteSink sink) {
  constexpr size_t kWorthRecord = 64 << 10;
  RecordWriter writer(sink, {}, offset);
  const std::string head(Serialize(
      pb::LogEntry{entry.table, MessageOf(entry.ledger), entry.step_scale,
                   entry.rate_factor, entry.decay}));
  CARLS_RETURN_IF_ERROR(writer.Write({kMagic, BytesOf(&kVersion), head}));
  std::string waiting;
  CARLS_RETURN_IF_ERROR(save([&](absl::string_view bytes) {
    if (waiting.size() + bytes.size() >= kWorthRecord)
      return writer.Write({std::exchange(waiting, {}), bytes});
    waiting.append(bytes);
    return absl::OkStatus();
  }));
  CARLS_RETURN_IF_ERROR(writer.WriteSection(waiting));
  return writer.Write({});
}

absl::StatusOr<uint64_t> ReadEntries(
    const ByteSource& file, int64_t& next,
    absl::FunctionRef<absl::Status(const LogEntry&, const ByteSource&)> take) {
  uint64_t offset = 0;
  while (offset < file.size()) {
    absl::StatusOr<WholeEntry> whole = ReadEntry(file, offset);
    if (absl::IsDataLoss(whole.status())) {
      CARLS_ASSIGN_OR_RETURN(const bool is_inside, HasEntryAfter(file, offset));
      if (!is_inside) break;
    } else {
      CARLS_RETURN_IF_ERROR(whole.status());
    }
    if (!whole.ok() || whole->entry.ledger.position != next) {
      return absl::DataLossError(
          absl::StrCat(file.name(), " is damaged in the entry at byte ", offset,
                       ". To start without that write and all later ones, cut "
                       "the file to that "
                       "size and remove any later log files."));
    }
    const auto rows =
        OpenCord(std::move(whole->rows),
                 absl::StrCat("Entry ", next++, " of ", file.name()));
    CARLS_RETURN_IF_ERROR(take(whole->entry, *rows));
    offset = whole->end;
  }
  return offset;
}

}  // namespace carls
