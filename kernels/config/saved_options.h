#pragma once

#include "absl/status/statusor.h"
#include "kernels/format/file_header.h"
#include "kernels/format/records.h"
#include "kernels/model/options.h"

namespace carls {

// The options of the table that wrote `header`. DataLoss if no table has that
// name and config.
absl::StatusOr<TableOptions> SavedOptions(const ByteSource& source,
                                          const FileHeader& header);

// The options of a table that only follows the saves of one with `trained`. It
// keeps nothing that training alone needs.
absl::StatusOr<TableOptions> ServingOptions(const TableOptions& trained);

}  // namespace carls
