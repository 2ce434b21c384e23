// Converts between NumPy's arrays and a table's.
#pragma once

#include <array>
#include <cstdlib>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "kernels/python/bridge.h"
#include "kernels/table/arrays.h"

namespace carls {

template <class T>
using NumpyArray = py::array_t<T, py::array::c_style>;

template <class T>
Array<T> ArrayOf(const NumpyArray<T>& array) {
  return {{array.data(), static_cast<size_t>(array.size())},
          {array.shape(), array.shape() + array.ndim()}};
}

// A copy of some keys, since another thread may change theirs once the GIL is
// released.
class NumpyKeys {
 public:
  // As carls_lite._arguments.Keys: a flat array of int64 or of objects, a
  // shape, and row splits if they are ragged.
  using Given = std::tuple<py::array, std::vector<int64_t>,
                           std::optional<std::vector<int64_t>>>;

  // A missing value becomes `padding`.
  NumpyKeys(absl::string_view name, const Given& given, KeyType type,
            Key padding);

  const KeyArray& array() const { return array_; }

 private:
  Buffer<int64_t> integers_;
  Buffer<Key> strings_;
  Buffer<char> bytes_;
  std::vector<int64_t> splits_;
  KeyArray array_;
};

// Collects a call's results without the GIL.
class NumpyResults final : public Results {
 public:
  explicit NumpyResults(KeyType key_type) : key_type_(key_type) {}

  KeySink OutputKeys(int place, const Shape& shape) const override;
  void OutputTags(int place, Keys tags) const override;
  // As a string here, as a Python object and in its array.
  size_t KeyBytes() const override { return 124; }

  // The one array, or the pair. It needs the GIL.
  py::object Take() {
    if (results_[1].type == nullptr) return Take(0);
    return py::make_tuple(Take(0), Take(1));
  }

 private:
  struct Result {
    Shape shape;
    const std::type_info* type = nullptr;  // Null for strings.
    std::unique_ptr<void, void (*)(void*)> data = {nullptr, std::free};
    std::vector<std::string> strings;
  };

  // Strings become an array of bytes objects. They are never the second.
  py::array Take(int place);
  void* Allocate(int place, const Shape& shape, const std::type_info& type,
                 size_t element_bytes) const override;

  const KeyType key_type_;
  mutable std::array<Result, 2> results_;
};

}  // namespace carls
