#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "kernels/base/memory.h"

namespace carls {

// Items of `width` elements each, in chunks. Only a small array moves as it
// grows, so growth copies next to nothing. Memory that was never written reads
// as zeros.
template <class T>
class ChunkedArray {
 public:
  explicit ChunkedArray(size_t width = 1) : width_(width) {
    const size_t item_bytes = std::max<size_t>(width * sizeof(T), 1);
    while (item_bytes << shift_ < 4 * kHugePage) ++shift_;
    last_in_chunk_ = chunk_items() - 1;
  }

  size_t width() const { return width_; }
  T* operator[](size_t item) const {
    return static_cast<T*>(chunks_[item >> shift_].data()) +
           (item & last_in_chunk_) * width_;
  }

  // The same for many items. Those below 0 count as 0.
  void Locate(absl::Span<const int32_t> items, const void** places) const {
    if (chunks_.empty()) return;
    const Pages* const chunks = chunks_.data();
    const size_t shift = shift_, last = last_in_chunk_, width = width_;
    for (int32_t given : items) {
      const size_t item = std::max(given, 0);
      *places++ =
          static_cast<T*>(chunks[item >> shift].data()) + (item & last) * width;
    }
  }

  // How many items lie in one piece from `item` on.
  size_t RunFrom(size_t item) const {
    return chunk_items() - (item & last_in_chunk_);
  }

  void Reserve(size_t items) {
    if (items > capacity_) Grow(items);
  }

  // Of an empty array. Other threads may then use its items while it grows.
  void NeverMove() {
    chunks_.reserve(1 << 16);
    Reserve(chunk_items());
  }

  // Frees the chunks that `items` items do not need, but for one spare.
  void Trim(size_t items) { Keep((items >> shift_) + 2); }

  // Gives back all that `items` items do not need.
  void ShrinkTo(size_t items) {
    Keep((items >> shift_) + 1);
    if (items >> shift_ < chunks_.size())
      chunks_.back().ReleaseFrom((items & last_in_chunk_) * width_ * sizeof(T));
  }

 private:
  size_t chunk_items() const { return size_t{1} << shift_; }

  void Grow(size_t items) {
    const size_t item_bytes = width_ * sizeof(T);
    if (capacity_ < chunk_items()) {
      size_t room = std::max(items, 2 * capacity_);
      if (room * item_bytes >= Pages::kLeastMapped || item_bytes == 0)
        room = chunk_items();
      // Small pages at the start keep a small table small.
      Pages first(room * item_bytes, kHugePage);
      chunks_.resize(1);
      std::copy_n(static_cast<char*>(chunks_[0].data()), chunks_[0].size(),
                  static_cast<char*>(first.data()));
      chunks_[0] = std::move(first);
      capacity_ = room;
    }
    for (; capacity_ < items; capacity_ += chunk_items())
      chunks_.emplace_back(chunk_items() * item_bytes, 0);
  }

  void Keep(size_t chunks) {
    if (chunks >= chunks_.size()) return;
    chunks_.resize(chunks);
    capacity_ = chunks << shift_;
  }

  size_t width_;
  size_t capacity_ = 0;
  int shift_ = 0;
  size_t last_in_chunk_;
  std::vector<Pages> chunks_;
};

}  // namespace carls
