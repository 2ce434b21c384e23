// The tags of a saved table. docs/file-format.md defines their bytes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/string_view.h"
#include "kernels/model/keys.h"

namespace carls {

// Equal tags give equal bytes, whatever their history. None give none.
class TagPacker {
 public:
  // Rows come in rising order.
  void Add(RowId row, absl::string_view tag) { rows_[tag].push_back(row); }
  std::string Pack() const;

 private:
  absl::flat_hash_map<std::string, std::vector<RowId>> rows_;
};

// Calls take(row, tag) for each tag of each of a save's `rows` rows. False if
// the bytes are impossible.
bool UnpackTags(absl::string_view bytes, int64_t rows,
                absl::FunctionRef<void(RowId, absl::string_view)> take);

}  // namespace carls
