// Reads the bytes of a save. These fail with DataLoss if the bytes are damaged,
// and with Unimplemented if they are of a newer version.
#pragma once

#include "kernels/format/file_header.h"
#include "kernels/format/records.h"
#include "kernels/model/assignment.h"
#include "kernels/model/options.h"
#include "kernels/rows/budget.h"
#include "kernels/rows/rows.h"

namespace carls {

// With `verify`, checks the rest of the save too, without keeping it.
FileHeader InspectTable(const ByteSource& source, bool verify,
                        const Threads& threads);

// The same, and it is damaged unless it has this mark.
void CheckMark(const ByteSource& source, int64_t mark, bool verify,
               const Threads& threads);

struct LoadedTable {
  Progress progress;
  std::shared_ptr<Rows> rows;
  Magnitudes magnitudes;
  // Under max_size, the rows by their last use, oldest first.
  std::vector<RowId> order = {};
  std::vector<RowId> sketch_lines = {};  // Those that the save holds.
  // Whether the save's sketch was larger, so that each line here is several.
  bool sketch_is_folded = false;
  int64_t mark = 0;
  // With a base, `rows` are those that differ from it, and belong at `places`.
  // `order` is then the end of the table's.
  std::optional<FileHeader::Base> base = std::nullopt;
  std::vector<RowId> places = {};
  // In `order` and in the tags of `rows`, these are numbered after `rows`.
  std::vector<NotedRow> notes = {};
  // On a disk, the memory of `rows` until a table takes them.
  std::shared_ptr<Budget::Share> claim = nullptr;
};

// For a save of changes, to a table that is not at their base.
[[noreturn]] void FailNotAtBase(const ByteSource& source);

// Reads the rows of a table or shard with `options`, however the save was
// sharded. Without `optimizer_state` the state has its initial value.
// InvalidArgument if the save does not fit the table.
LoadedTable ReadTable(const ByteSource& source, const TableOptions& options,
                      bool optimizer_state, const Threads& threads);

}  // namespace carls
