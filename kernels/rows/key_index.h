#pragma once

#include <cstring>

#include "absl/numeric/bits.h"
#include "kernels/model/keys.h"

namespace carls {

// Maps fingerprints to rows. It keeps 32 bits of each, so the caller tells
// whether a candidate is the row that it means. Not synchronised.
//
// This is extendible hashing over linearly probed segments. A full segment
// splits alone, so growth never stops for longer than one segment takes.
class KeyIndex {
  // All zeros when empty.
  struct Entry {
    uint32_t tag;
    RowId row_plus_one;

    bool empty() const { return row_plus_one == 0; }
    RowId row() const { return row_plus_one - 1; }
  };

 public:
  // A `dense` one is slower, and takes no more than DenseBytes.
  explicit KeyIndex(bool dense = false);
  static int64_t DenseBytes(int64_t rows) {
    return sizeof(Entry) * absl::bit_ceil<uint64_t>(rows / 0.77);
  }

  // The first candidate for which matches(row) holds, or kNoRow.
  template <class Matches>
  RowId Find(uint64_t fingerprint, const Matches& matches) const {
    const uint32_t tag = Tag(fingerprint);
    const Segment& segment = SegmentOf(tag);
    for (uint32_t i = tag & segment.mask;; i = (i + 1) & segment.mask) {
      const Entry entry = segment.entries()[i];
      if (entry.empty()) return kNoRow;
      if (entry.tag == tag && matches(entry.row())) return entry.row();
    }
  }

  // Where a fingerprint's entry nearly always is, if it has one. It is good
  // until the index changes.
  class Window {
   public:
    void Prefetch() const {
      __builtin_prefetch(first_);
      __builtin_prefetch(first_ + kEntries - 1);
      asm volatile("");  // As in simd::PrefetchLine.
    }
    // The candidate if the window has just one, and else any number. It takes
    // no branch, since how far a probe goes cannot be predicted.
    RowId Guess() const {
      using Halves = uint32_t __attribute__((vector_size(16)));
      using Pair = uint64_t __attribute__((vector_size(16)));
      Pair rows = {};
      for (size_t i = 0; i < kEntries; i += 2) {
        Pair pair;
        std::memcpy(&pair, first_ + i, sizeof(pair));
        rows |= pair & Pair(Halves(pair) == tag_) << 32;
      }
      return ((rows[0] | rows[1]) >> 32) - 1;
    }

   private:
    friend KeyIndex;
    static constexpr uint32_t kEntries = 4;

    const Entry* first_;
    uint32_t tag_;
  };

  Window WindowOf(uint64_t fingerprint) const {
    Window window;
    const Segment& segment = SegmentOf(window.tag_ = Tag(fingerprint));
    window.first_ =
        segment.entries() + std::min(window.tag_ & segment.mask,
                                     segment.mask + 1 - Window::kEntries);
    return window;
  }

  // Changes nothing if it throws.
  void Insert(uint64_t fingerprint, RowId row);

  // Makes the room that `rows` entries would end with, and so saves moving
  // them.
  void Reserve(size_t rows);

  // These two need a pair that is in the index.
  void Erase(uint64_t fingerprint, RowId row);
  void Renumber(uint64_t fingerprint, RowId from, RowId to);

 private:
  // Holds the tags whose top `depth` bits are `prefix`.
  struct Segment {
    Segment(size_t capacity, int depth, uint32_t prefix, bool dense);

    Entry* entries() const { return static_cast<Entry*>(pages.data()); }
    void Put(Entry entry);
    uint32_t PlaceOf(uint32_t tag, RowId row) const;

    Pages pages;
    uint32_t mask;
    int depth;
    uint32_t prefix;
    uint32_t size = 0;
    uint32_t limit;
  };

  uint32_t Tag(uint64_t fingerprint) const { return fingerprint * salt_ >> 32; }
  Segment& SegmentOf(uint32_t tag) const {
    return *directory_[uint64_t{tag} >> (32 - depth_)];
  }
  void MakeRoom(const Segment& full);

  // Secret, so that nobody can choose keys that crowd one place.
  uint64_t salt_;
  bool dense_;
  int depth_ = 0;
  // By a tag's top `depth_` bits. A shallower segment is listed several times.
  std::vector<std::shared_ptr<Segment>> directory_;
};

}  // namespace carls
