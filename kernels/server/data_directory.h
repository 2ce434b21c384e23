#pragma once

#include <memory>
#include <string>
#include <thread>

#include "kernels/base/cancellation.h"
#include "kernels/platform/file_system.h"
#include "kernels/server/catalog.h"
#include "kernels/server/write_log.h"

namespace carls {

// Where a server keeps its tables: for each, what Table.save would write, and a
// ledger; and for all, a log of the writes since. One DataDirectory at a time,
// in any process, has a directory.
class DataDirectory {
 public:
  // `log` writes to `path`, which is absolute.
  DataDirectory(std::string path, Catalog& catalog, WriteLog& log,
                const Threads& threads)
      : path_(std::move(path)),
        catalog_(catalog),
        log_(log),
        threads_(threads) {}

  // Creates the directory if need be, and fills the catalog, which is empty. An
  // error names the file.
  void Open();
  // Saves each table that has changed, even if another fails.
  void SaveChanged() const;
  // The same, and then drops the entries of the log that those files hold.
  void Compact();

 private:
  // A table is dropped once it has a mark, a file that outlasts its own files
  // and its entries in the log.
  void Erase(HostedTable& table, absl::FunctionRef<void()> forget);
  bool IsDropped(absl::string_view name, int64_t id) const;
  // Removes the files of the marked tables, and with `marks` those too.
  void RemoveDropped(bool marks) const;

  // The path of a table's files, less their endings.
  std::string StemOf(absl::string_view name) const;
  std::string MarkOf(absl::string_view name, int64_t id) const;
  void LoadTable(const std::string& file) const;
  // Returns the number of the entry that would come next, or 0 without a log.
  int64_t Replay() const;

  const std::string path_;
  FileSystem& files_ = FileSystemOf(path_);
  Catalog& catalog_;
  WriteLog& log_;
  const Threads& threads_;
  std::unique_ptr<FileLock> lock_;
  absl::Mutex files_mutex_;  // Held while the tables' files change.
};

// Keeps a catalog's tables in a data directory. In the background it syncs the
// log, and compacts it.
class Keeper {
 public:
  struct Periods {
    absl::Duration sync;  // With 0, before each reply.
    absl::Duration save;
  };

  // `path` is absolute, since the process may move to another directory.
  Keeper(const std::string& path, Periods periods, Catalog& catalog,
         const Threads& threads);
  ~Keeper() { StopThreads(); }

  // Loads the tables into the catalog, which must be empty.
  void Start();
  // Once no call runs: saves the tables, and leaves no log. It may be repeated.
  void Finish();
  WriteLog& log() { return log_; }

 private:
  void CompactUntilStopped();
  bool IsLogLarge() const;
  void StopThreads();

  const Periods periods_;
  Catalog& catalog_;
  WriteLog log_;
  DataDirectory directory_;
  Cancellation stop_syncer_, stop_compactor_;
  std::thread syncer_, compactor_;
};

}  // namespace carls
