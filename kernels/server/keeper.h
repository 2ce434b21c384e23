#pragma once

#include <functional>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "kernels/base/cancellation.h"
#include "kernels/server/data_directory.h"

namespace carls {

// Keeps a catalog's tables in a data directory. In the background it syncs the
// log, and compacts it: it saves the tables that have changed, and drops the
// entries that those files hold.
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
  absl::Status Start();
  // Tells `report` whether all is well, now and at each change. It may be null.
  void ReportHealthTo(std::function<void(bool)> report);
  // Once no call runs: saves the tables, and leaves no log. It may be repeated.
  absl::Status Finish();
  const WriteLog& log() const { return log_; }

 private:
  void ReportHealth();
  void SyncUntilStopped();
  void CompactUntilStopped();
  bool IsLogLarge() const;
  absl::Status Compact();
  absl::Status Erase(HostedTable& table, absl::FunctionRef<void()> forget);
  void StopThreads();

  const Periods periods_;
  Catalog& catalog_;
  WriteLog log_;
  DataDirectory directory_;

  // Held while the tables' files change.
  absl::Mutex files_mutex_;
  absl::Mutex report_mutex_;
  std::function<void(bool)> report_ ABSL_GUARDED_BY(report_mutex_);
  Cancellation stop_syncer_, stop_compactor_;
  std::thread syncer_, compactor_;
};

}  // namespace carls
