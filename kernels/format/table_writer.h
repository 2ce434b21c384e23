// Writes the bytes of a saved table. docs/file-format.md defines them.
#pragma once

#include "kernels/format/file_header.h"
#include "kernels/format/records.h"
#include "kernels/rows/instant.h"

namespace carls {

// All that a save holds beside the rows.
struct SaveContents {
  // Without the sizes of its sections.
  FileHeader header;
  // With a base: the rows that it writes whole, rising, and then those that it
  // notes, rising.
  std::vector<RowId> places = {};
  // That of the rows' use, oldest first, or empty. With a base, only its end.
  std::vector<RowId> order = {};
  std::string sketch = {};
  bool has_tags = false;
};

void WriteTable(SaveContents contents, Instant& rows, ByteSink sink,
                const Threads& threads);

}  // namespace carls
