#pragma once

#include "kernels/format/file_header.h"
#include "kernels/rows/record_file.h"
#include "kernels/rows/row_storage.h"

namespace carls {

// From version 6 on, the last record's checksum covers all records before it.
inline uint64_t IdentityOf(const ByteSource& source) {
  const uint64_t end = std::min<uint64_t>(source.size(), 4096);
  return Fingerprint(absl::StrCat(source.size(), source.ReadUpTo(0, end),
                                  source.ReadUpTo(source.size() - end, end)));
}

inline bool IsKept(const FileHeader& header, const TableOptions& options) {
  return options.skips_saved_state && !header.base && header.version >= 6 &&
         header.rows > 0;
}

// Takes the rows of one saved table to disk, past the cache. A replica's whole
// table goes into a file that is kept, where its next start finds it.
class Spill {
 public:
  Spill(Pager& pager, const ByteSource& source, const FileHeader& header,
        const TableOptions& options, size_t shard)
      : pager_(pager),
        rows_(header.rows),
        identity_(IsKept(header, options) ? IdentityOf(source) : 0),
        preparing_(options.disk, options.RowBytes(), identity_) {
    if (!IsKept(header, options)) return;
    // A later version of the same table and shard takes the file's place.
    const uint64_t slot = Fingerprint(absl::StrCat(options.name, "/", shard));
    path_ =
        absl::StrCat(options.disk->directory(), "/prepared-", absl::Hex(slot),
                     ".", absl::Hex(identity_), "-", preparing_.BytesFor(1));
    kept_ = DirectFile::Open(path_, preparing_.BytesFor(rows_));
  }

  // Whether the rows are there already, and else whether they must come in
  // their order.
  bool is_prepared() const { return kept_ != nullptr; }
  bool is_ordered() const { return !path_.empty() && !kept_; }

  // `row_of` gives the table's number for each of these rows, or kNoRow.
  void Write(const RowStorage& rows, size_t count,
             absl::FunctionRef<RowId(size_t)> row_of) {
    RecordFile& file = path_.empty() ? *pager_.backing().file : preparing_;
    file.Flush();  // While the disk takes nothing, memory must not fill.
    for (size_t i = 0; i < count; ++i) {
      if (row_of(i) == kNoRow) continue;
      const auto part = [&](RowStorage::Part part) {
        return BytesOf(rows.Stored(i, part), rows.bytes(part));
      };
      const RecordFile::Place place =
          file.Append(part(RowStorage::kValues), part(RowStorage::kState));
      if (path_.empty()) pager_.Put(row_of(i), place);
    }
    file.Flush();
  }

  // The table's rows from `first` on are those of the save.
  void Finish(RowId first) {
    if (path_.empty()) return;
    if (!kept_) {
      preparing_.Flush(true);
      (kept_ = preparing_.file())->KeepAs(path_);
    }
    pager_.backing().file->Mount(kept_, identity_, rows_,
                                 [&](size_t i, RecordFile::Place place) {
                                   pager_.Put(first + i, place);
                                 });
  }

 private:
  Pager& pager_;
  const size_t rows_;
  const uint64_t identity_;
  RecordFile preparing_;
  std::string path_;  // Empty if nothing is kept.
  std::shared_ptr<DirectFile> kept_;
};

}  // namespace carls
