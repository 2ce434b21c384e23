// The bytes of a saved table. docs/file-format.md defines them.
#ifndef CARLS_KERNELS_TABLE_TABLE_FILE_H_
#define CARLS_KERNELS_TABLE_TABLE_FILE_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/table/options.h"
#include "kernels/table/records.h"
#include "kernels/table/rows.h"
#include "kernels/table/update.h"

namespace carls {

inline constexpr uint32_t kFormatVersion = 1;

// What changes in a table beside its rows.
struct Progress {
  uint64_t seed;
  uint64_t training_draws;
  uint64_t inference_draws;
  int64_t step;
  float learning_rate;
};

struct FileHeader {
  int64_t rows;
  int64_t dim;
  KeyType key_type;
  Optimizer::Rule rule;
  Progress progress;
  std::string name;
  std::string config;
};

absl::Status WriteTable(const TableOptions& options, const Progress& progress,
                        const Rows& rows, ByteSink sink,
                        const Threads& threads);

// These fail with DataLoss if the bytes are damaged, and with Unimplemented if
// they are of a newer version.

// With `verify`, checks the rest of the file too, without keeping it.
absl::StatusOr<FileHeader> InspectTable(const ByteSource& source, bool verify,
                                        const Threads& threads);

struct LoadedTable {
  Progress progress;
  std::unique_ptr<Rows> rows;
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
