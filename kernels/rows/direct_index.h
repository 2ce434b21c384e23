#pragma once

#include <atomic>

#include "absl/numeric/bits.h"
#include "kernels/model/keys.h"
#include "kernels/simd/prefetch.h"

namespace carls {

// Remembers the rows of small int64 keys, such as a database's ids, so that one
// read finds them. It may lack any key. Readers may Note at once, but else it
// is not synchronised.
class DirectIndex {
 public:
  // Covers two to four times as many keys as there are rows. In a large
  // table, wide ranges of keys that it does not use cost no memory.
  void Reserve(size_t rows) {
    if (4 * rows < 2 * limit_ || rows < kLeastRows) return;
    const size_t limit = absl::bit_floor(4 * rows);
    slots_ = Pages(limit * sizeof(Slot), 0);
    limit_ = limit;
  }

  bool Covers(uint64_t key) const { return key < limit_; }
  // Writes each key's row, or kNoRow. Returns how many it lacks.
  size_t Find(absl::Span<const int64_t> keys, RowId* rows) const {
    if (limit_ == 0) return std::fill_n(rows, keys.size(), kNoRow) - rows;
    static constexpr Slot kEmpty = 0;
    const Slot* const all = slots();
    const uint64_t limit = limit_;
    size_t lacking = 0;
    const auto slot = [&](uint64_t key) {
      return key < limit ? all + key : &kEmpty;
    };
    // Prefetches can await more lines at once than reads can.
    for (int64_t key : keys) simd::PrefetchLine(slot(key));
    for (size_t i = 0; i < keys.size(); i += simd::kCacheLine / sizeof(RowId))
      simd::PrefetchToWrite(rows + i);
    for (int64_t key : keys) {
      const RowId stored = slot(key)->load(std::memory_order_relaxed);
      *rows++ = stored - 1;
      lacking += stored == 0;
    }
    return lacking;
  }
  // With kNoRow, it forgets the key.
  void Note(int64_t key, RowId row) const {
    if (Covers(key) && slots()[key].load(std::memory_order_relaxed) != row + 1)
      slots()[key].store(row + 1, std::memory_order_relaxed);
  }

 private:
  using Slot = std::atomic<RowId>;  // A row plus one.
  static constexpr size_t kLeastRows = 4;

  Slot* slots() const { return static_cast<Slot*>(slots_.data()); }

  size_t limit_ = 0;
  Pages slots_;
};

}  // namespace carls
