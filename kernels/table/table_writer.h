// Writes the bytes of a saved table. docs/file-format.md defines them.
#ifndef CARLS_KERNELS_TABLE_TABLE_WRITER_H_
#define CARLS_KERNELS_TABLE_TABLE_WRITER_H_

#include "kernels/table/file_header.h"
#include "kernels/table/rows.h"
#include "kernels/table/sketch.h"

namespace carls {

// `sketch` may be null.
absl::Status WriteTable(const TableOptions& options, const Progress& progress,
                        const ClientState& client, const Rows& rows,
                        const Sketch* sketch, ByteSink sink,
                        const Threads& threads);

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_TABLE_WRITER_H_
