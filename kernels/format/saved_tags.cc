#include "kernels/format/saved_tags.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/limits.h"
#include "kernels/base/memory.h"
#include "kernels/format/records.h"

namespace carls {
namespace {

struct TagSizes {
  uint32_t name_bytes;
  uint32_t rows;
};

}  // namespace

std::string TagPacker::Pack() const {
  std::vector<absl::string_view> names;
  for (const auto& [name, rows] : rows_) names.push_back(name);
  std::sort(names.begin(), names.end());
  std::string bytes;
  for (absl::string_view name : names) {
    const std::vector<RowId>& rows = rows_.find(name)->second;
    const TagSizes sizes = {static_cast<uint32_t>(name.size()),
                            static_cast<uint32_t>(rows.size())};
    absl::StrAppend(&bytes, BytesOf(&sizes), name,
                    BytesOf(rows.data(), rows.size()));
  }
  return bytes;
}

bool UnpackTags(absl::string_view bytes, int64_t rows,
                absl::FunctionRef<void(RowId, absl::string_view)> take) {
  for (TagSizes sizes; !bytes.empty();) {
    if (!Take(bytes, sizes) || sizes.name_bytes == 0 ||
        sizes.name_bytes > std::min<size_t>(kMaxKeyBytes, bytes.size()))
      return false;
    const absl::string_view name = bytes.substr(0, sizes.name_bytes);
    bytes.remove_prefix(name.size());
    for (RowId row; sizes.rows-- > 0; take(row, name)) {
      if (!Take(bytes, row) || row < 0 || row >= rows) return false;
    }
  }
  return true;
}

}  // namespace carls
