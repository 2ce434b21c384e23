// Checksummed records in a stream of bytes.
#pragma once

#include <cstring>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "kernels/base/threads.h"

namespace carls {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
              "Numbers are stored as they lie in memory.");

// Takes the next bytes. It is called by one thread at a time.
using ByteSink = absl::FunctionRef<absl::Status(absl::string_view)>;

class ByteSource {
 public:
  virtual ~ByteSource() = default;

  // For error messages.
  virtual std::string name() const = 0;
  virtual uint64_t size() const = 0;
  // Fills `out`, which ends within size(). Safe to call from many threads.
  virtual absl::Status Read(uint64_t offset, absl::Span<char> out) const = 0;
  // Whether it should be read once and in order, as an object store's file.
  virtual bool IsSequential() const { return false; }

  absl::Status Damaged(absl::string_view how) const;
};

// A source that knows all but its bytes from the start.
class FixedSource : public ByteSource {
 public:
  FixedSource(std::string name, uint64_t size, bool sequential = false)
      : name_(std::move(name)), size_(size), sequential_(sequential) {}

  std::string name() const final { return name_; }
  uint64_t size() const final { return size_; }
  bool IsSequential() const final { return sequential_; }

 private:
  const std::string name_;
  const uint64_t size_;
  const bool sequential_;
};

void CopyBytes(const absl::Cord& from, void* to);

// A part of `whole`, which must outlive it.
std::unique_ptr<ByteSource> SliceOf(const ByteSource& whole, uint64_t begin,
                                    uint64_t size, std::string name);
std::unique_ptr<ByteSource> OpenCord(absl::Cord bytes, std::string name);

class RecordWriter {
 public:
  // `offset` bytes come before the first record.
  RecordWriter(ByteSink sink, const Threads& threads, uint64_t offset = 0)
      : sink_(sink), threads_(threads), offset_(offset) {}

  // Each later record has a link, which sums up all records before it. So a
  // part of one file cannot pass for the rest of another.
  void Chain() { chained_ = true; }
  // One record of all `pieces`.
  absl::Status Write(absl::Span<const absl::string_view> pieces);
  // Any number of bytes, in as many records as they need, or none.
  absl::Status WriteSection(absl::string_view bytes);

 private:
  const ByteSink sink_;
  const Threads threads_;
  uint64_t offset_;
  bool chained_ = false;
  uint32_t link_ = 0;
};

// A record that lies within its source. Its contents are unchecked until read.
class Record {
 public:
  // The one at `offset`, which it moves past that.
  static absl::StatusOr<Record> Next(const ByteSource& source,
                                     uint64_t& offset);

  uint64_t length() const { return length_; }

  // `pieces` have length() bytes together.
  absl::Status ReadInto(absl::Span<const absl::Span<char>> pieces) const;
  absl::StatusOr<std::string> Read() const;

 private:
  Record(const ByteSource& source, uint64_t offset, uint32_t length,
         uint32_t link)
      : source_(&source), offset_(offset), length_(length), link_(link) {}

  const ByteSource* source_;
  uint64_t offset_;
  uint32_t length_;
  uint32_t link_;  // 0 outside a chain.
};

// Whether the first record starts so. It may yet be damaged.
absl::StatusOr<bool> StartsWithMagic(const ByteSource& source,
                                     absl::string_view magic);
// Unimplemented if `version` is above `newest`.
absl::Status CheckVersion(const ByteSource& source, uint32_t version,
                          uint32_t newest);

// Takes a number off the front of `bytes`, if it is there.
template <class T>
bool Take(absl::string_view& bytes, T& number) {
  if (bytes.size() < sizeof(T)) return false;
  std::memcpy(&number, bytes.data(), sizeof(T));
  bytes.remove_prefix(sizeof(T));
  return true;
}

// These move `offset` past what they return.
absl::StatusOr<std::string> ReadNext(const ByteSource& source,
                                     uint64_t& offset);
absl::StatusOr<std::string> ReadSection(const ByteSource& source,
                                        uint64_t& offset, uint64_t size);

}  // namespace carls
