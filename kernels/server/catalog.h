#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/server/hosted_table.h"
#include "kernels/table/replicas.h"

namespace carls {

// A server's tables by name. Safe to call from many threads.
class Catalog {
 public:
  using Entry = std::shared_ptr<HostedTable>;
  // Makes a drop last. It has not happened unless it calls `forget`.
  using Eraser =
      std::function<void(HostedTable&, absl::FunctionRef<void()> forget)>;

  const std::shared_ptr<Budget>& budget() const { return budget_; }
  // Comes before the first table, if their rows are to lie there.
  void UseDisk(std::shared_ptr<Disk> disk) {
    budget_ = (disk_ = std::move(disk))->budget();
  }
  // An empty table in this catalog's memory and on its disk, for Adopt.
  Entry Make(TableOptions options, const Ledger& ledger, WriteLog* log) const {
    options.disk = disk_;
    return std::make_shared<HostedTable>(options, ledger, budget_, log);
  }

  // Comes before the first Open, if the tables are to outlast the server.
  void KeepIn(WriteLog& log, Eraser eraser) {
    log_ = &log;
    eraser_ = std::move(eraser);
  }
  // Adds a table whose name is new.
  void Adopt(Entry table);
  // From now on it holds just these, and clients create and drop none.
  // New calls wait while they take `changes`, so all tables change together.
  void Mirror(const std::vector<Entry>& replicas,
              const std::vector<ReplicaChange>& changes,
              const Threads& threads);

  // The table of this name, which is created with `config` if there is none.
  Entry Open(const std::string& name, absl::string_view config);
  // In these two, an `id` of 0 matches any.
  Entry Find(const std::string& name, int64_t id) const;
  // Reads under way finish first, and then free the rows.
  void Drop(const std::string& name, int64_t id);
  std::vector<Entry> All() const;

 private:
  std::string NoSuchTable(const std::string& name) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  std::shared_ptr<Disk> disk_;
  std::shared_ptr<Budget> budget_ = std::make_shared<Budget>();
  WriteLog* log_ = nullptr;
  Eraser eraser_;
  absl::Mutex drop_mutex_;
  mutable absl::Mutex mutex_ ABSL_ACQUIRED_AFTER(drop_mutex_);
  std::map<std::string, Entry> tables_ ABSL_GUARDED_BY(mutex_);
  bool mirrors_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace carls
