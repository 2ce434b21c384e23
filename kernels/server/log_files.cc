#include "kernels/server/log_files.h"

#include <optional>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "kernels/base/limits.h"
#include "kernels/base/memory.h"
#include "kernels/config/proto.h"
#include "kernels/platform/file_system.h"

namespace carls {
namespace {

constexpr absl::string_view kMagic = "CARLS write\n";
constexpr uint32_t kVersion = 1;
constexpr char kEnding[] = ".log";

struct WholeEntry {
  pb::LogEntry entry;
  Ledger ledger;
  absl::Cord rows;
  uint64_t end;
};

// Nothing if it is damaged.
std::optional<WholeEntry> ReadEntry(const ByteSource& file,
                                    uint64_t offset) try {
  const Opening first = ReadOpening(file, offset, kMagic, kVersion);
  WholeEntry whole = {{}, {}, {}, offset};
  const auto parse = [&] {
    whole.entry = Parse<pb::LogEntry>(absl::Cord(first.rest));
    whole.ledger = LedgerOf(whole.entry.ledger);
  };
  if (!Succeeds(parse)) return std::nullopt;
  while (true) {
    std::string piece = ReadNext(file, whole.end);
    if (piece.empty()) return whole;
    whole.rows.Append(absl::string_view(piece));
  }
} catch (const Failure& failure) {
  if (failure.code() != Code::kDataLoss) throw;
  return std::nullopt;
}

// Whether a sector of the disk between these offsets reads as one that was not
// written. The first may have been, up to `begin`.
bool HasHole(const ByteSource& file, uint64_t begin, uint64_t end) {
  constexpr uint64_t kSector = 512;
  for (uint64_t next; (next = (begin / kSector + 1) * kSector) <= end;
       begin = next) {
    const auto bytes = file.ReadUpTo(begin, next - begin);
    if (bytes.find_first_not_of('\0') == bytes.npos) return true;
  }
  return false;
}

// Whether a crash explains the bad entry at `bad`. Pages that were never synced
// reach the disk in any order, so whole entries may follow a hole. A checksum
// covers its record's offset, so no key can pass for an entry.
bool IsTorn(const ByteSource& file, uint64_t bad) {
  constexpr uint64_t kAtOnce = 1 << 20;
  std::optional<uint64_t> next_whole;
  for (uint64_t offset = bad + 1; offset + sizeof(uint64_t) < file.size();
       offset += kAtOnce) {
    const std::string bytes =
        file.ReadUpTo(offset + sizeof(uint64_t), kAtOnce + kMagic.size());
    for (size_t at = 0; (at = bytes.find(kMagic, at)) != bytes.npos; ++at) {
      const auto later = ReadEntry(file, offset + at);
      if (!later) continue;
      if (later->entry.synced > static_cast<int64_t>(bad)) return false;
      if (!next_whole) next_whole = offset + at;
    }
  }
  return next_whole ? HasHole(file, bad, *next_whole) : true;
}

}  // namespace

std::string LogPath(const std::string& directory, int64_t first) {
  return absl::StrFormat("%s/%020d%s", directory, first, kEnding);
}

std::map<int64_t, std::string> ListLog(const std::string& directory) {
  std::map<int64_t, std::string> paths;
  for (const std::string& name : FileSystemOf(directory).List(directory)) {
    if (int64_t first;
        absl::SimpleAtoi(absl::StripSuffix(name, kEnding), &first) &&
        first > 0 && first <= kLargestCount && LogPath("", first) == "/" + name)
      paths[first] = LogPath(directory, first);
  }
  return paths;
}

void WriteEntry(const pb::LogEntry& entry,
                absl::FunctionRef<void(ByteSink)> save, uint64_t offset,
                ByteSink sink) {
  constexpr size_t kWorthRecord = 64 << 10;
  RecordWriter writer(sink, {}, offset);
  const std::string head(Serialize(entry));
  writer.Write({kMagic, BytesOf(&kVersion), head});
  std::string waiting;
  save([&](absl::string_view bytes) {
    if (waiting.size() + bytes.size() >= kWorthRecord)
      return writer.Write({std::exchange(waiting, {}), bytes});
    waiting.append(bytes);
  });
  writer.WriteSection(waiting);
  writer.Write({});
}

uint64_t ReadEntries(const ByteSource& file, int64_t& next, TakeEntry take) {
  uint64_t offset = 0;
  while (offset < file.size()) {
    std::optional<WholeEntry> whole = ReadEntry(file, offset);
    if (!whole && IsTorn(file, offset)) break;
    if (!whole || whole->entry.ledger.position != next) {
      Fail(Code::kDataLoss, file.name(), " is damaged in the entry at byte ",
           offset,
           ". To start without that write and all later ones, cut "
           "the file to that size and remove any later log files.");
    }
    const auto rows =
        OpenCord(std::move(whole->rows),
                 absl::StrCat("Entry ", next++, " of ", file.name()));
    take(whole->entry, whole->ledger, *rows);
    offset = whole->end;
  }
  return offset;
}

}  // namespace carls
