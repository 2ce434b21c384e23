// What a saved table holds before its rows. docs/file-format.md defines it.
#pragma once

#include "kernels/format/records.h"
#include "kernels/model/gradient.h"
#include "kernels/model/options.h"
#include "kernels/model/stats.h"

namespace carls {

// Only a table with biases needs it. The others are saved in the one before.
inline constexpr uint32_t kFormatVersion = 7;

// A row of which only the count, the date or the tags differ from a base.
struct NotedRow {
  RowId row;
  uint32_t last_seen;
  int64_t count;
};

struct FileHeader {
  size_t state_floats() const { return Optimizer{rule}.StateFloats(dim, bias); }
  size_t ValueBytes() const { return (dim + bias) * SizeOf(value_type); }
  size_t RowBytes() const {
    return ValueBytes() + state_floats() * sizeof(float);
  }

  // The rows that the sections may name.
  int64_t numbered_rows() const { return rows + (base ? base->noted_rows : 0); }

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
  // Names this state of the table, unless it is 0.
  int64_t mark = 0;
  // Set if the file holds only the rows that differ from an earlier state.
  struct Base {
    int64_t mark;
    int64_t rows_after;  // The size of the table, with these changes.
    int64_t noted_rows = 0;
  };
  std::optional<Base> base = std::nullopt;
  ValueType value_type = ValueType::kFloat32;
  // The table's sketch_bytes.
  int64_t sketch_size = kDefaultSketchBytes;
  bool bias = false;
  // Set by ReadHeader: the version, and where the rows start.
  uint32_t version = kFormatVersion;
  uint64_t end = 0;
};

void WriteHeader(FileHeader header, RecordWriter& writer);

// DataLoss if the bytes are damaged, and Unimplemented if they are of a newer
// version.
FileHeader ReadHeader(const ByteSource& source);

// InvalidArgument if a table with `options` cannot take what was saved.
void CheckFit(const ByteSource& source, const FileHeader& header,
              const TableOptions& options, bool optimizer_state);

}  // namespace carls
