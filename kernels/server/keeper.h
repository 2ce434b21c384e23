#pragma once

#include <string>
#include <thread>

#include "kernels/base/cancellation.h"
#include "kernels/server/data_directory.h"

namespace carls {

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
