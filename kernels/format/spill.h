#pragma once

#include "kernels/format/file_header.h"
#include "kernels/rows/record_file.h"
#include "kernels/rows/row_storage.h"

namespace carls {

// Takes the rows of one saved table to disk, past the cache. A replica's whole
// table goes into a file that is kept, where its next start finds it.
class Spill {
 public:
  Spill(Pager& pager, const ByteSource& source, const FileHeader& header,
        const TableOptions& options, size_t shard);

  // Whether the rows are there already, and else whether they must come in
  // their order.
  bool is_prepared() const { return kept_ != nullptr; }
  bool is_ordered() const { return !path_.empty() && !kept_; }

  // `row_of` gives the table's number for each of these rows, or kNoRow.
  void Write(const RowStorage& rows, size_t count,
             absl::FunctionRef<RowId(size_t)> row_of);
  // The table's rows from `first` on are those of the save.
  void Finish(RowId first);

 private:
  Pager& pager_;
  const size_t rows_;
  const uint64_t identity_;
  RecordFile preparing_;
  std::string path_;  // Empty if nothing is kept.
  std::shared_ptr<DirectFile> kept_;
};

}  // namespace carls
