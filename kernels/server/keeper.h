#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "kernels/base/cancellation.h"
#include "kernels/base/threads.h"
#include "kernels/server/catalog.h"
#include "kernels/server/data_directory.h"
#include "kernels/server/write_log.h"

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

  // Loads the tables into `catalog`, which must be empty.
  static absl::StatusOr<std::unique_ptr<Keeper>> Start(const std::string& path,
                                                       Periods periods,
                                                       Catalog& catalog,
                                                       const Threads& threads);
  ~Keeper();

  // Tells `report` whether all is well, now and at each change. It may be null.
  void ReportHealthTo(std::function<void(bool)> report);
  // Once no call runs: saves the tables, and leaves no log. It may be repeated.
  absl::Status Finish();
  const WriteLog& log() const { return log_; }

 private:
  Keeper(std::unique_ptr<DataDirectory> directory, Periods periods,
         Catalog& catalog, const Threads& threads);
  void ReportHealth();
  void SyncUntilStopped();
  void CompactUntilStopped();
  bool IsLogLarge() const;
  absl::Status Compact();
  absl::Status Erase(HostedTable& table, absl::FunctionRef<void()> forget);
  void StopThreads();

  const std::unique_ptr<DataDirectory> directory_;
  const Periods periods_;
  Catalog& catalog_;
  const Threads& threads_;
  WriteLog log_;

  // Held while the tables' files change.
  absl::Mutex files_mutex_;
  absl::Mutex report_mutex_;
  std::function<void(bool)> report_ ABSL_GUARDED_BY(report_mutex_);
  Cancellation stop_syncer_, stop_compactor_;
  std::thread syncer_, compactor_;
};

}  // namespace carls
