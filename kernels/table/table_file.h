// The bytes of a saved table. docs/file-format.md defines them.
#ifndef CARLS_KERNELS_TABLE_TABLE_FILE_H_
#define CARLS_KERNELS_TABLE_TABLE_FILE_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/table/file_header.h"
#include "kernels/table/options.h"
#include "kernels/table/records.h"
#include "kernels/table/rows.h"
#include "kernels/table/sketch.h"
#include "kernels/table/update.h"

namespace carls {

// `sketch` may be null.
absl::Status WriteTable(const TableOptions& options, const Progress& progress,
                        const ClientState& client, const Rows& rows,
                        const Sketch* sketch, ByteSink sink,
                        const Threads& threads);

// These fail with DataLoss if the bytes are damaged, and with Unimplemented if
// they are of a newer version.

// With `verify`, checks the rest of the file too, without keeping it.
absl::StatusOr<FileHeader> InspectTable(const ByteSource& source, bool verify,
                                        const Threads& threads);

struct LoadedTable {
  Progress progress;
  std::unique_ptr<Rows> rows;
  std::unique_ptr<Sketch> sketch;  // Null unless the options have a min_count.
  Magnitudes magnitudes;
};

// Reads rows for a table with `options`. Without `optimizer_state` the slots
// have their initial value. InvalidArgument if the file does not fit the table.
absl::StatusOr<LoadedTable> ReadTable(const ByteSource& source,
                                      const TableOptions& options,
                                      bool optimizer_state,
                                      const Threads& threads);

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_TABLE_FILE_H_
