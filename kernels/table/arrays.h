// A framework's arrays as a table sees them, and where its results go.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <typeinfo>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_join.h"
#include "absl/types/span.h"
#include "kernels/model/keys.h"

namespace carls {

using Shape = absl::InlinedVector<int64_t, 4>;

inline int64_t ElementCount(const Shape& shape) {
  uint64_t count = 1;  // It may wrap on its way to an axis of 0.
  for (int64_t size : shape) count *= size;
  return count;
}

inline Shape WithAxis(Shape shape, int64_t last) {
  shape.push_back(last);
  return shape;
}

inline Shape WithoutLastAxis(const Shape& shape) {
  return Shape(shape.begin(), shape.end() - 1);
}

inline std::string ShapeText(const Shape& shape) {
  return "[" + absl::StrJoin(shape, ",") + "]";
}

// Dense and row-major. Like KeyArray, it owns nothing.
template <class T>
struct Array {
  absl::Span<const T> values;
  Shape shape;
};

// Keys or tags, unchecked.
struct KeyArray {
  // Writes keys[begin] up to keys[end], as views of those strings of `data`.
  // Returns the size of the longest.
  using ViewStrings = size_t (*)(const void* data, size_t begin, size_t end,
                                 Key* keys);

  static KeyArray Of(absl::Span<const int64_t> integers, Shape shape) {
    return {integers.data(), integers.size(), nullptr, std::move(shape)};
  }
  // For any string class with data() and size().
  template <class String>
  static KeyArray OfStrings(absl::Span<const String> strings, Shape shape) {
    const auto view = [](const void* data, size_t begin, size_t end, Key* to) {
      const auto* from = static_cast<const String*>(data);
      size_t longest = 0;
      for (size_t i = begin; i < end; ++i) {
        to[i] = Key(from[i].data(), from[i].size());
        longest = std::max(longest, to[i].size());
      }
      return longest;
    };
    return {strings.data(), strings.size(), view, std::move(shape)};
  }

  KeyType type() const { return view ? KeyType::kString : KeyType::kInt64; }
  bool is_ragged() const { return !splits.empty(); }
  // That of a result with one element for each key.
  Shape result_shape() const {
    return is_ragged() ? Shape{static_cast<int64_t>(size)} : shape;
  }

  const void* data;
  size_t size;
  ViewStrings view;  // Null for integers.
  // Of ragged keys, it is that of their lists, or empty if any would do.
  Shape shape;
  absl::Span<const int64_t> splits = {};
};

// Makes the arrays that a call returns, each once. `place` counts them from 0.
class Results {
 public:
  template <class T>
  absl::Span<T> Output(int place, const Shape& shape) const {
    CheckRoom(shape, sizeof(T));
    return {static_cast<T*>(Allocate(place, shape, typeid(T), sizeof(T))),
            static_cast<size_t>(ElementCount(shape))};
  }
  template <class T>
  void OutputCopy(int place, absl::Span<const T> values) const {
    const auto copy = Output<T>(place, {static_cast<int64_t>(values.size())});
    std::copy(values.begin(), values.end(), copy.begin());
  }
  virtual KeySink OutputKeys(int place, const Shape& shape) const = 0;
  virtual void OutputTags(int place, Keys tags) const = 0;
  // What one of the table's keys takes in a result, if it is short.
  virtual size_t KeyBytes() const = 0;

 protected:
  ~Results() = default;
  static void CheckRoom(const Shape& shape, size_t element_bytes);

 private:
  virtual void* Allocate(int place, const Shape& shape,
                         const std::type_info& type,
                         size_t element_bytes) const = 0;
};

}  // namespace carls
