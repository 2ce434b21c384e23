#include "kernels/format/records.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kernels/base/memory.h"
#include "kernels/base/status.h"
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
absl::Status ReadNumber(const ByteSource& source, uint64_t offset, T& number) {
  return source.Read(offset,
                     {reinterpret_cast<char*>(&number), sizeof(number)});
}

}  // namespace

absl::Status RecordWriter::Write(absl::Span<const absl::string_view> pieces) {
  threads_.ThrowIfCancelled();
  uint64_t length = 0;
  for (absl::string_view piece : pieces) length += piece.size();
  if (length > kLongestRecord) {
    return absl::InvalidArgumentError(
        absl::StrCat("A table's name and config take ", length,
                     " bytes, but may take ", kLongestRecord, "."));
  }
  absl::Status status;
  const Head head = {static_cast<uint32_t>(length), chained_ ? link_ : 0};
  uint32_t checksum = 0;
  // The checksum is computed while the bytes are written.
  const Threads one_thread;
  (length > 65536 ? threads_ : one_thread).For(2, 1, [&](size_t task, size_t) {
    if (task == 1) {
      checksum = Checksum(offset_, head, pieces);
      return;
    }
    status = sink_(BytesOf(&head));
    for (size_t i = 0; i < pieces.size() && status.ok(); ++i)
      status = sink_(pieces[i]);
  });
  CARLS_RETURN_IF_ERROR(status);
  offset_ += kFraming + length;
  link_ = LinkAfter(head, checksum);
  return sink_(BytesOf(&checksum));
}

absl::Status RecordWriter::WriteSection(absl::string_view bytes) {
  constexpr size_t kRecordBytes = 2 << 20;
  for (size_t begin = 0; begin < bytes.size(); begin += kRecordBytes)
    CARLS_RETURN_IF_ERROR(Write({bytes.substr(begin, kRecordBytes)}));
  return absl::OkStatus();
}

absl::StatusOr<Record> Record::Next(const ByteSource& source,
                                    uint64_t& offset) {
  const uint64_t left = source.size() - offset;
  Head head = {};
  if (left >= kFraming) CARLS_RETURN_IF_ERROR(ReadNumber(source, offset, head));
  const uint64_t length = head.length;
  if (length > kLongestRecord) {
    return source.Damaged(absl::StrCat("the record at byte ", offset,
                                       " claims ", length, " bytes"));
  }
  if (left < kFraming + length) {
    return source.Damaged(
        absl::StrCat("it is cut short, after ", source.size(), " bytes"));
  }
  if (head.link != 0 && left >= 2 * kFraming + length) {
    struct {
      uint32_t checksum;
      Head next;
    } seam;
    CARLS_RETURN_IF_ERROR(
        ReadNumber(source, offset + sizeof(head) + length, seam));
    if (seam.next.link != LinkAfter(head, seam.checksum)) {
      return source.Damaged(absl::StrCat(
          "the bytes from ", offset + kFraming + length,
          " on do not belong to those before, as in a file that was replaced "
          "while it was copied"));
    }
  }
  const uint64_t start = std::exchange(offset, offset + kFraming + length);
  return Record(source, start, head.length, head.link);
}

absl::Status Record::ReadInto(absl::Span<const absl::Span<char>> pieces) const {
  uint64_t at = offset_ + sizeof(length_) + sizeof(link_);
  for (absl::Span<char> piece : pieces) {
    CARLS_RETURN_IF_ERROR(source_->Read(at, piece));
    at += piece.size();
  }
  uint32_t checksum;
  CARLS_RETURN_IF_ERROR(ReadNumber(*source_, at, checksum));
  if (checksum == Checksum(offset_, {length_, link_}, pieces))
    return absl::OkStatus();
  return source_->Damaged(
      absl::StrCat("the record at byte ", offset_, " fails its checksum"));
}

absl::StatusOr<std::string> Record::Read() const {
  std::string bytes(length_, 0);
  CARLS_RETURN_IF_ERROR(ReadInto({absl::MakeSpan(bytes)}));
  return bytes;
}

absl::StatusOr<bool> StartsWithMagic(const ByteSource& source,
                                     absl::string_view magic) {
  CARLS_ASSIGN_OR_RETURN(const std::string start,
                         source.ReadUpTo(sizeof(Head), magic.size()));
  return start == magic;
}

absl::StatusOr<Opening> ReadOpening(const ByteSource& source, uint64_t& offset,
                                    absl::string_view magic, uint32_t newest) {
  CARLS_ASSIGN_OR_RETURN(const std::string bytes, ReadNext(source, offset));
  absl::string_view rest = bytes;
  uint32_t version;
  if (!absl::ConsumePrefix(&rest, magic) || !Take(rest, version) ||
      version == 0)
    return source.Damaged("it has no format version");
  if (version <= newest) return Opening{version, std::string(rest)};
  return absl::UnimplementedError(
      absl::StrCat(source.name(), " has format version ", version,
                   ", which is newer than version ", newest,
                   " that this release reads. Upgrade carls-ops."));
}

absl::StatusOr<std::string> ReadNext(const ByteSource& source,
                                     uint64_t& offset) {
  CARLS_ASSIGN_OR_RETURN(const Record record, Record::Next(source, offset));
  return record.Read();
}

absl::StatusOr<std::string> ReadSection(const ByteSource& source,
                                        uint64_t& offset, uint64_t size) {
  std::string bytes;
  while (bytes.size() < size) {
    CARLS_ASSIGN_OR_RETURN(const std::string piece, ReadNext(source, offset));
    bytes += piece;
  }
  if (bytes.size() == size) return bytes;
  return source.Damaged(
      absl::StrCat("the section before byte ", offset, " has the wrong size"));
}

}  // namespace carls
