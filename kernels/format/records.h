// Checksummed records in a stream of bytes.
#pragma once

#include <cstring>
#include <string>

#include "kernels/base/threads.h"
#include "kernels/format/sources.h"

namespace carls {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
              "Numbers are stored as they lie in memory.");

class RecordWriter {
 public:
  // `offset` bytes come before the first record.
  RecordWriter(ByteSink sink, const Threads& threads, uint64_t offset = 0)
      : sink_(sink), threads_(threads), offset_(offset) {}

  // Each later record has a link, which sums up all records before it. So a
  // part of one file cannot pass for the rest of another.
  void Chain() { chained_ = true; }
  // One record of all `pieces`.
  void Write(absl::Span<const absl::string_view> pieces);
  // Any number of bytes, in as many records as they need, or none.
  void WriteSection(absl::string_view bytes);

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
  static Record Next(const ByteSource& source, uint64_t& offset);

  uint64_t length() const { return length_; }

  // `pieces` have length() bytes together.
  void ReadInto(absl::Span<const absl::Span<char>> pieces) const;
  std::string Read() const;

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
bool StartsWithMagic(const ByteSource& source, absl::string_view magic);

// The record that begins a table, an index of shards or an entry of a log.
struct Opening {
  uint32_t version;
  std::string rest;  // What follows the magic and the version.
};

// Takes a number off the front of `bytes`, if it is there.
template <class T>
bool Take(absl::string_view& bytes, T& number) {
  if (bytes.size() < sizeof(T)) return false;
  std::memcpy(&number, bytes.data(), sizeof(T));
  bytes.remove_prefix(sizeof(T));
  return true;
}

// These move `offset` past what they return.
std::string ReadNext(const ByteSource& source, uint64_t& offset);
std::string ReadSection(const ByteSource& source, uint64_t& offset,
                        uint64_t size);
// Unimplemented if its version is above `newest`.
Opening ReadOpening(const ByteSource& source, uint64_t& offset,
                    absl::string_view magic, uint32_t newest);

}  // namespace carls
