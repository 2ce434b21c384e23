#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/base/threads.h"
#include "kernels/platform/file_system.h"
#include "kernels/rows/budget.h"
#include "kernels/server/catalog.h"
#include "kernels/server/hosted_table.h"
#include "kernels/server/write_log.h"

namespace carls {

// Where a server keeps its tables: for each, what Table.save would write, and a
// ledger; and for all, a log of the writes since. One DataDirectory at a time,
// in any process, has a directory.
class DataDirectory {
 public:
  // Creates the directory if need be.
  static absl::StatusOr<std::unique_ptr<DataDirectory>> Open(
      const std::string& path);

  const std::string& path() const { return path_; }

  // Fills an empty catalog, whose tables will write to `log`. An error names
  // the file.
  absl::Status Load(Catalog& catalog, WriteLog& log,
                    const Threads& threads) const;

  absl::Status SaveIfChanged(HostedTable& table, WriteLog& log,
                             const Threads& threads) const;

  // A table is dropped once it has a mark, a file that outlasts its own files
  // and its entries in the log.
  absl::Status MarkDropped(const HostedTable& table) const;
  bool IsDropped(absl::string_view name, int64_t id) const;
  // Removes the files of the marked tables, and with `marks` those too.
  absl::Status RemoveDropped(bool marks) const;

 private:
  DataDirectory(std::string path, std::unique_ptr<FileLock> lock)
      : path_(std::move(path)), lock_(std::move(lock)) {}

  // The path of a table's files, less their endings.
  std::string StemOf(absl::string_view name) const;
  std::string MarkOf(absl::string_view name, int64_t id) const;
  absl::StatusOr<std::unique_ptr<HostedTable>> LoadTable(
      const std::string& file, std::shared_ptr<Budget> budget, WriteLog& log,
      const Threads& threads) const;
  // Returns the number of the entry that would come next, or 0 without a log.
  absl::StatusOr<int64_t> Replay(Catalog& catalog, WriteLog& log,
                                 const Threads& threads) const;

  const std::string path_;
  FileSystem& files_ = FileSystemOf(path_);
  const std::unique_ptr<FileLock> lock_;
};

}  // namespace carls
