#pragma once

#include "kernels/base/threads.h"
#include "kernels/model/keys.h"

namespace carls {

// A set of rows that can be added to without allocating, and listed without
// visiting the table's every row.
class RowBits {
 public:
  bool empty() const { return empty_; }
  size_t bytes() const { return 8 * (bits_.size() + summary_.size()); }

  // Makes room for the rows below `size`.
  void Reserve(size_t size) {
    summary_.resize(std::max(summary_.size(), CeilDiv(size, 64 * 64)));
    bits_.resize(std::max(bits_.size(), CeilDiv(size, 64)));
  }

  bool Has(size_t row) const { return bits_[row / 64] >> row % 64 & 1; }
  void Add(size_t row) {
    bits_[row / 64] |= uint64_t{1} << row % 64;
    summary_[row / 64 / 64] |= uint64_t{1} << row / 64 % 64;
    empty_ = false;
  }

  // Those below `end`, in order.
  std::vector<RowId> List(RowId end) const {
    std::vector<RowId> rows;
    ForWords([&](size_t word) {
      for (uint64_t bits = bits_[word]; bits != 0; bits &= bits - 1) {
        const RowId row = 64 * word + __builtin_ctzll(bits);
        if (row < end) rows.push_back(row);
      }
    });
    return rows;
  }

  void Clear() {
    if (empty_) return;
    ForWords([&](size_t word) { bits_[word] = 0; });
    std::fill(summary_.begin(), summary_.end(), 0);
    empty_ = true;
  }

 private:
  template <class Visit>
  void ForWords(const Visit& visit) const {
    for (size_t s = 0; !empty_ && s < summary_.size(); ++s) {
      for (uint64_t words = summary_[s]; words != 0; words &= words - 1)
        visit(64 * s + __builtin_ctzll(words));
    }
  }

  std::vector<uint64_t> bits_;
  // A bit for each word of `bits_` that is not zero.
  std::vector<uint64_t> summary_;
  bool empty_ = true;
};

}  // namespace carls
