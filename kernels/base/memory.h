// Large allocations. They fail by throwing std::bad_alloc, as the standard
// containers do, and the caller of a table turns that into a status.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <new>
#include <type_traits>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace carls {

inline constexpr size_t kHugePage = 2 << 20;

// ResourceExhausted if `bytes` more would not fit. Linux grants memory that it
// does not have and kills the process that then uses it, so ask first.
void CheckMemory(double bytes, absl::string_view purpose);
// The same for memory that outlasts the call. It leaves room for other calls.
void CheckGrowth(double bytes, absl::string_view purpose);

// Hands what the allocator holds unused back to the system.
void ReleaseFreedMemory();

// Zeroed memory that starts on a cache line. A large piece comes from the
// system, and costs nothing until it is touched.
class Pages {
 public:
  // Smaller ones come from the heap: a process may have only so many maps.
  static constexpr size_t kLeastMapped = 1 << 20;

  Pages() = default;
  // Huge pages make random access faster, but round the cost up to their size.
  // They are asked for from `huge_from` on, a multiple of that size.
  Pages(size_t bytes, size_t huge_from);

  void* data() const { return data_.get(); }
  size_t size() const { return data_ ? data_.get_deleter().bytes : 0; }
  // Of a large piece, gives back the whole pages from `offset` on.
  void ReleaseFrom(size_t offset);

 private:
  struct Free {
    void operator()(void* data) const;
    size_t bytes;
  };
  std::unique_ptr<void, Free> data_;
};

// Memory that starts on a cache line.
void* AllocateLines(size_t bytes);
void FreeLines(void* lines);

// An array that starts on a cache line and is not initialised.
template <class T>
class Buffer {
 public:
  static_assert(std::is_trivially_copyable_v<T>);

  Buffer() = default;
  explicit Buffer(size_t size)
      : data_(static_cast<T*>(AllocateLines(size * sizeof(T)))), size_(size) {}

  static Buffer CopyOf(absl::Span<const T> values) {
    Buffer copy(values.size());
    std::copy(values.begin(), values.end(), copy.begin());
    return copy;
  }

  T* data() const { return data_.get(); }
  size_t size() const { return size_; }
  T& operator[](size_t i) const { return data_.get()[i]; }
  T* begin() const { return data(); }
  T* end() const { return data() + size_; }
  absl::Span<T> span() const { return {data(), size_}; }

 private:
  struct Free {
    void operator()(T* data) const { FreeLines(data); }
  };
  std::unique_ptr<T, Free> data_;
  size_t size_ = 0;
};

template <class T>
absl::string_view BytesOf(const T* values, size_t count = 1) {
  return {reinterpret_cast<const char*>(values), count * sizeof(T)};
}

template <class Array>
absl::string_view BytesIn(const Array& array) {
  return BytesOf(array.data(), array.size());
}

}  // namespace carls
