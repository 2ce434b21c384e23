#ifndef CARLS_KERNELS_BASE_CHUNKED_ARRAY_H_
#define CARLS_KERNELS_BASE_CHUNKED_ARRAY_H_

#include <algorithm>
#include <cstddef>
#include <vector>

#include "kernels/base/memory.h"

namespace carls {

// Items of `width` elements each, in chunks that never move, so that growth
// copies nothing. Memory that was never written reads as zeros.
template <class T>
class ChunkedArray {
 public:
  explicit ChunkedArray(size_t width = 1) : width_(width) {
    const size_t item_bytes = std::max<size_t>(width * sizeof(T), 1);
    while (item_bytes << shift_ < 4 * kHugePage) ++shift_;
  }

  size_t width() const { return width_; }
  T* operator[](size_t item) const {
    return static_cast<T*>(chunks_[item >> shift_].data()) +
           (item & (chunk_items() - 1)) * width_;
  }

  // How many items lie in one piece from `item` on.
  size_t RunFrom(size_t item) const {
    return chunk_items() - (item & (chunk_items() - 1));
  }

  void Reserve(size_t items) {
    while (chunks_.size() << shift_ < items) {
      const size_t bytes = chunk_items() * width_ * sizeof(T);
      // Small pages at the start keep a small table small.
      const size_t huge_from = chunks_.empty() ? kHugePage : 0;
      chunks_.push_back(bytes == 0 ? Pages() : Pages(bytes, huge_from));
    }
  }

  // Frees the chunks that `items` items do not need, but for one spare.
  void Trim(size_t items) {
    chunks_.resize(std::min(chunks_.size(), (items >> shift_) + 2));
  }

  // Gives back all that `items` items do not need.
  void ShrinkTo(size_t items) {
    chunks_.resize(std::min(chunks_.size(), (items >> shift_) + 1));
    if (items >> shift_ < chunks_.size())
      chunks_.back().ReleaseFrom((items & (chunk_items() - 1)) * width_ *
                                 sizeof(T));
  }

 private:
  size_t chunk_items() const { return size_t{1} << shift_; }

  size_t width_;
  int shift_ = 0;
  std::vector<Pages> chunks_;
};

}  // namespace carls

#endif  // CARLS_KERNELS_BASE_CHUNKED_ARRAY_H_
