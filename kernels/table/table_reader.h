// Reads the bytes of a save. These fail with DataLoss if the bytes are damaged,
// and with Unimplemented if they are of a newer version.
#ifndef CARLS_KERNELS_TABLE_TABLE_READER_H_
#define CARLS_KERNELS_TABLE_TABLE_READER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/table/file_header.h"
#include "kernels/table/rows.h"
#include "kernels/table/sketch.h"
#include "kernels/table/update.h"

namespace carls {

// With `verify`, checks the rest of the save too, without keeping it.
absl::StatusOr<FileHeader> InspectTable(const ByteSource& source, bool verify,
                                        const Threads& threads);

struct LoadedTable {
  Progress progress;
  std::unique_ptr<Rows> rows;
  std::unique_ptr<Sketch> sketch;  // Null unless the options have a min_count.
  Magnitudes magnitudes;
};

// Reads the rows of a table or shard with `options`, however the save was
// sharded. Without `optimizer_state` the slots have their initial value.
// InvalidArgument if the save does not fit the table.
absl::StatusOr<LoadedTable> ReadTable(const ByteSource& source,
                                      const TableOptions& options,
                                      bool optimizer_state,
                                      const Threads& threads);

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_TABLE_READER_H_
