#ifndef CARLS_KERNELS_INDEX_STALE_ROWS_H_
#define CARLS_KERNELS_INDEX_STALE_ROWS_H_

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/base/threads.h"
#include "kernels/model/keys.h"

namespace carls {

// A set of rows that can be added to without allocating, and listed without
// visiting the table's every row.
class StaleRows {
 public:
  bool empty() const { return empty_; }
  size_t bytes() const { return 8 * (bits_.size() + summary_.size()); }

  // Makes room for the rows below `size`. The set must be empty.
  void Resize(size_t size) {
    bits_.resize(CeilDiv(size, 64));
    summary_.resize(CeilDiv(bits_.size(), 64));
  }

  void Add(size_t row) {
    bits_[row / 64] |= uint64_t{1} << row % 64;
    summary_[row / 64 / 64] |= uint64_t{1} << row / 64 % 64;
    empty_ = false;
  }

  // Empties the set, and returns its rows below `end` in order.
  std::vector<RowId> Take(RowId end) {
    std::vector<RowId> rows;
    for (size_t s = 0; s < summary_.size(); ++s) {
      for (uint64_t& words = summary_[s]; words != 0; words &= words - 1) {
        const size_t word = 64 * s + __builtin_ctzll(words);
        for (uint64_t& bits = bits_[word]; bits != 0; bits &= bits - 1) {
          const RowId row = 64 * word + __builtin_ctzll(bits);
          if (row < end) rows.push_back(row);
        }
      }
    }
    empty_ = true;
    return rows;
  }

 private:
  std::vector<uint64_t> bits_;
  // A bit for each word of `bits_` that is not zero.
  std::vector<uint64_t> summary_;
  bool empty_ = true;
};

}  // namespace carls

#endif  // CARLS_KERNELS_INDEX_STALE_ROWS_H_
