#include "kernels/rows/key_index.h"

#include <random>

#include "kernels/base/random.h"

namespace carls {
namespace {

constexpr size_t kFirstCapacity = 32;
// One huge page of entries. The tag's other bits choose the segment.
constexpr int kPlaceBits = 18;
constexpr size_t kFullCapacity = size_t{1} << kPlaceBits;

}  // namespace

KeyIndex::Segment::Segment(size_t capacity, int depth, uint32_t prefix,
                           bool dense)
    : pages(capacity * sizeof(Entry), 0),
      mask(capacity - 1),
      depth(depth),
      prefix(prefix),
      // Segments fill at one pace. Unequal limits spread their splits out.
      limit(capacity * (dense ? 0.78 + 0.1 * Random(prefix).Uniform()
                              : 0.5 + 0.25 * Random(prefix).Uniform())) {}

void KeyIndex::Segment::Put(Entry entry) {
  uint32_t i = entry.tag & mask;
  while (!entries()[i].empty()) i = (i + 1) & mask;
  entries()[i] = entry;
  ++size;
}

uint32_t KeyIndex::Segment::PlaceOf(uint32_t tag, RowId row) const {
  uint32_t i = tag & mask;
  while (entries()[i].row() != row) i = (i + 1) & mask;
  return i;
}

KeyIndex::KeyIndex(bool dense)
    : salt_(Random(std::random_device()()).Bits() | 1),
      dense_(dense),
      directory_{std::make_shared<Segment>(kFirstCapacity, 0, 0, dense)} {}

void KeyIndex::Insert(uint64_t fingerprint, RowId row) {
  const uint32_t tag = Tag(fingerprint);
  while (SegmentOf(tag).size >= SegmentOf(tag).limit) MakeRoom(SegmentOf(tag));
  SegmentOf(tag).Put({tag, row + 1});
}

void KeyIndex::Reserve(size_t rows) {
  constexpr uint64_t kTags = uint64_t{1} << 32;
  for (uint64_t tag = 0; tag < kTags; tag += kTags >> SegmentOf(tag).depth) {
    while (rows >> SegmentOf(tag).depth > SegmentOf(tag).limit)
      MakeRoom(SegmentOf(tag));
  }
}

void KeyIndex::MakeRoom(const Segment& full) {
  const size_t capacity = full.mask + size_t{1};
  const int split = capacity == kFullCapacity;
  const int depth = full.depth + split;
  if (depth > 32 - kPlaceBits) throw std::bad_alloc();

  // Either two halves of the same capacity, or one segment of twice that.
  std::vector<std::shared_ptr<Segment>> heirs;
  for (int half = 0; half <= split; ++half) {
    heirs.push_back(
        std::make_shared<Segment>(split ? capacity : 2 * capacity, depth,
                                  full.prefix << split | half, dense_));
  }
  for (size_t i = 0; i < capacity && full.size > 0; ++i) {
    const Entry entry = full.entries()[i];
    if (entry.empty()) continue;
    heirs[uint64_t{entry.tag} >> (32 - depth) & split]->Put(entry);
  }
  if (depth > depth_) {
    std::vector<std::shared_ptr<Segment>> doubled(2 * directory_.size());
    for (size_t i = 0; i < doubled.size(); ++i) doubled[i] = directory_[i / 2];
    directory_ = std::move(doubled);
    ++depth_;
  }
  const size_t listings = size_t{1} << (depth_ - depth);
  for (const auto& heir : heirs) {
    std::fill_n(directory_.begin() + heir->prefix * listings, listings, heir);
  }
}

void KeyIndex::Erase(uint64_t fingerprint, RowId row) {
  const uint32_t tag = Tag(fingerprint);
  Segment& segment = SegmentOf(tag);
  Entry* entries = segment.entries();
  const uint32_t mask = segment.mask;
  // Close the gap with each later entry whose probe passes through it.
  uint32_t gap = segment.PlaceOf(tag, row);
  for (uint32_t i = (gap + 1) & mask; !entries[i].empty(); i = (i + 1) & mask) {
    if (((i - entries[i].tag) & mask) >= ((i - gap) & mask)) {
      entries[gap] = entries[i];
      gap = i;
    }
  }
  entries[gap] = {};
  --segment.size;
}

void KeyIndex::Renumber(uint64_t fingerprint, RowId from, RowId to) {
  const uint32_t tag = Tag(fingerprint);
  Segment& segment = SegmentOf(tag);
  segment.entries()[segment.PlaceOf(tag, from)].row_plus_one = to + 1;
}

}  // namespace carls
