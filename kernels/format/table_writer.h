// Writes the bytes of a saved table. docs/file-format.md defines them.
#ifndef CARLS_KERNELS_FORMAT_TABLE_WRITER_H_
#define CARLS_KERNELS_FORMAT_TABLE_WRITER_H_

#include "kernels/base/threads.h"
#include "kernels/format/file_header.h"
#include "kernels/format/records.h"
#include "kernels/model/gradient.h"
#include "kernels/model/keys.h"
#include "kernels/model/options.h"
#include "kernels/rows/rows.h"
#include "kernels/rows/sketch.h"

namespace carls {

// `order` is that of the rows' use, oldest first, or empty. `sketch` may be
// null.
absl::Status WriteTable(const TableOptions& options, const Progress& progress,
                        const ClientState& client, const Rows& rows,
                        absl::Span<const RowId> order, const Sketch* sketch,
                        ByteSink sink, const Threads& threads);

}  // namespace carls

#endif  // CARLS_KERNELS_FORMAT_TABLE_WRITER_H_
