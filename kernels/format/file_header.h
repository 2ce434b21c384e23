// What a saved table holds before its rows. docs/file-format.md defines it.
#ifndef CARLS_KERNELS_FORMAT_FILE_HEADER_H_
#define CARLS_KERNELS_FORMAT_FILE_HEADER_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/format/records.h"
#include "kernels/model/gradient.h"
#include "kernels/model/keys.h"
#include "kernels/model/options.h"

namespace carls {

// A table without tags is written as version 2, which older releases open.
inline constexpr uint32_t kFormatVersion = 3;

// What changes in a table beside its rows.
struct Progress {
  uint64_t seed;
  uint64_t training_draws;
  uint64_t inference_draws;
  int64_t step;
  float learning_rate;
  int64_t admissions = 0;
  int64_t evictions = 0;
};

struct FileHeader {
  size_t state_floats() const { return Optimizer{rule}.StateFloats(dim); }

  int64_t rows;
  int64_t dim;
  KeyType key_type;
  Optimizer::Rule rule;
  Progress progress;
  std::string name;
  std::string config;
  ClientState client = {};
  // The sizes of the sections after the rows.
  uint64_t order_bytes = 0;
  uint64_t sketch_bytes = 0;
  uint64_t tag_bytes = 0;
  // Set by ReadHeader: where the rows start.
  uint64_t end = 0;
};

absl::Status WriteHeader(const FileHeader& header, RecordWriter& writer);

// DataLoss if the bytes are damaged, and Unimplemented if they are of a newer
// version.
absl::StatusOr<FileHeader> ReadHeader(const ByteSource& source);

// InvalidArgument if a table with `options` cannot take what was saved.
absl::Status CheckFit(const ByteSource& source, const FileHeader& header,
                      const TableOptions& options, bool optimizer_state);

}  // namespace carls

#endif  // CARLS_KERNELS_FORMAT_FILE_HEADER_H_
