#include "kernels/format/records.h"

#include <utility>

#include "absl/strings/strip.h"
#include "kernels/base/memory.h"
#include "kernels/format/crc.h"

namespace carls {
namespace {

constexpr uint64_t kFraming = sizeof(uint64_t) + sizeof(uint32_t);
// Far above what we write. A damaged length then costs little memory.
constexpr uint64_t kLongestRecord = 64 << 20;

struct Head {
  uint32_t length;
  uint32_t link;
};

// What the next record's link is. It covers this record's link too, so that a
// reader who skips the payload still follows the chain. It is never 0.
uint32_t LinkAfter(Head head, uint32_t checksum) {
  const uint32_t both[] = {head.link, checksum};
  return static_cast<uint32_t>(absl::ComputeCrc32c(BytesOf(both, 2))) | 1;
}

// It covers the offset, so that whole records cannot change places unnoticed.
template <class Piece>
uint32_t Checksum(uint64_t offset, Head head, absl::Span<const Piece> pieces) {
  absl::crc32c_t sum =
      ExtendCrc(absl::ComputeCrc32c(BytesOf(&offset)), BytesOf(&head));
  for (Piece piece : pieces) sum = ExtendCrc(sum, {piece.data(), piece.size()});
  return static_cast<uint32_t>(sum);
}

template <class T>
void ReadNumber(const ByteSource& source, uint64_t offset, T& number) {
  source.Read(offset, {reinterpret_cast<char*>(&number), sizeof(number)});
}

}  // namespace

void RecordWriter::Write(absl::Span<const absl::string_view> pieces) {
  threads_.ThrowIfCancelled();
  uint64_t length = 0;
  for (absl::string_view piece : pieces) length += piece.size();
  if (length > kLongestRecord) {
    Refuse("A table's name and config take ", length, " bytes, but may take ",
           kLongestRecord, ".");
  }
  const Head head = {static_cast<uint32_t>(length), chained_ ? link_ : 0};
  uint32_t checksum = 0;
  // The checksum is computed while the bytes are written.
  const Threads one_thread;
  (length > 65536 ? threads_ : one_thread).For(2, 1, [&](size_t task, size_t) {
    if (task == 1) {
      checksum = Checksum(offset_, head, pieces);
      return;
    }
    sink_(BytesOf(&head));
    for (absl::string_view piece : pieces) sink_(piece);
  });
  offset_ += kFraming + length;
  link_ = LinkAfter(head, checksum);
  sink_(BytesOf(&checksum));
}

void RecordWriter::WriteSection(absl::string_view bytes) {
  constexpr size_t kRecordBytes = 2 << 20;
  for (size_t begin = 0; begin < bytes.size(); begin += kRecordBytes)
    Write({bytes.substr(begin, kRecordBytes)});
}

Record Record::Next(const ByteSource& source, uint64_t& offset) {
  const uint64_t left = source.size() - offset;
  Head head = {};
  if (left >= kFraming) ReadNumber(source, offset, head);
  const uint64_t length = head.length;
  if (length > kLongestRecord)
    source.Reject("the record at byte ", offset, " claims ", length, " bytes");
  if (left < kFraming + length)
    source.Reject("it is cut short, after ", source.size(), " bytes");
  if (head.link != 0 && left >= 2 * kFraming + length) {
    struct {
      uint32_t checksum;
      Head next;
    } seam;
    ReadNumber(source, offset + sizeof(head) + length, seam);
    if (seam.next.link != LinkAfter(head, seam.checksum)) {
      source.Reject(
          "the bytes from ", offset + kFraming + length,
          " on do not belong to those before, as in a file that was replaced "
          "while it was copied");
    }
  }
  const uint64_t start = std::exchange(offset, offset + kFraming + length);
  return Record(source, start, head.length, head.link);
}

void Record::ReadInto(absl::Span<const absl::Span<char>> pieces) const {
  uint64_t at = offset_ + sizeof(length_) + sizeof(link_);
  for (absl::Span<char> piece : pieces) {
    source_->Read(at, piece);
    at += piece.size();
  }
  uint32_t checksum;
  ReadNumber(*source_, at, checksum);
  if (checksum != Checksum(offset_, {length_, link_}, pieces))
    source_->Reject("the record at byte ", offset_, " fails its checksum");
}

std::string Record::Read() const {
  std::string bytes(length_, 0);
  ReadInto({absl::MakeSpan(bytes)});
  return bytes;
}

bool StartsWithMagic(const ByteSource& source, absl::string_view magic) {
  return source.ReadUpTo(sizeof(Head), magic.size()) == magic;
}

Opening ReadOpening(const ByteSource& source, uint64_t& offset,
                    absl::string_view magic, uint32_t newest) {
  const std::string bytes = ReadNext(source, offset);
  absl::string_view rest = bytes;
  uint32_t version;
  if (!absl::ConsumePrefix(&rest, magic) || !Take(rest, version) ||
      version == 0)
    source.Reject("it has no format version");
  if (version <= newest) return Opening{version, std::string(rest)};
  Fail(Code::kUnimplemented, source.name(), " has format version ", version,
       ", which is newer than version ", newest,
       " that this release reads. Upgrade carls-ops.");
}

std::string ReadNext(const ByteSource& source, uint64_t& offset) {
  return Record::Next(source, offset).Read();
}

std::string ReadSection(const ByteSource& source, uint64_t& offset,
                        uint64_t size) {
  std::string bytes;
  while (bytes.size() < size) bytes += ReadNext(source, offset);
  if (bytes.size() == size) return bytes;
  source.Reject("the section before byte ", offset, " has the wrong size");
}

}  // namespace carls
