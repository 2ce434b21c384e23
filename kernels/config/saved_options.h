#pragma once

#include "kernels/format/file_header.h"
#include "kernels/format/records.h"
#include "kernels/model/options.h"

namespace carls {

// The options of the table that wrote `header`. DataLoss if no table has that
// name and config.
TableOptions SavedOptions(const ByteSource& source, const FileHeader& header);

// The options of a table that only follows the saves of one with `trained`. It
// keeps nothing that training alone needs.
TableOptions ServingOptions(const TableOptions& trained);

}  // namespace carls
