// Keys in NumPy arrays.
#pragma once

#include <string>
#include <vector>

#include "kernels/model/keys.h"
#include "kernels/model/options.h"
#include "kernels/python/bridge.h"

namespace carls {

// Copies a flat array of int64 or of objects, in which a missing value is
// padding. Another thread may change the array once the GIL is released.
OwnedKeys ReadKeyArray(absl::string_view name, const py::array& flat,
                       KeyType type, Key padding);

// Collects a call's keys without the GIL, for an array of int64 or of bytes.
class KeyResult {
 public:
  KeyResult(KeyType type, const std::vector<py::ssize_t>& shape);

  KeySink sink();
  py::array Finish();

 private:
  py::array array_;
  int64_t* const integers_;  // Null for strings.
  std::vector<std::string> strings_;
};

}  // namespace carls
