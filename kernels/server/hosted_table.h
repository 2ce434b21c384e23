#pragma once

#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "generated/protos.h"
#include "kernels/model/options.h"
#include "kernels/rows/budget.h"
#include "kernels/server/ledger.h"
#include "kernels/server/write_log.h"
#include "kernels/store/local_store.h"
#include "kernels/table/table.h"

namespace carls {

// A table on a server: a store, its place in the log, and the last write of
// each client.
class HostedTable {
 public:
  // Without a `log`, the table ends with the server.
  HostedTable(const TableOptions& options, const Ledger& ledger,
              std::shared_ptr<Budget> budget, WriteLog* log = nullptr);
  HostedTable(std::shared_ptr<Table> table, const Ledger& ledger,
              WriteLog* log);

  // Serves a Table::Replica, and refuses writes.
  static std::shared_ptr<HostedTable> Replica(std::shared_ptr<Table> table);

  const TableOptions& options() const { return options_; }
  int64_t id() const { return id_; }
  pb::TableInfo Describe();

  // For reads. Every change goes through Write.
  const std::shared_ptr<Table>& table() const { return table_; }
  Store& store() { return table_->store(); }
  bool is_replica() const { return options_.skips_saved_state; }
  // Waits for a write under way. Later ones fail so, unless this is OK.
  void RefuseWrites(absl::Status refusal);

  // DataLoss, once, if a crash has lost a write that this client was told of.
  void CheckAcknowledged(const pb::Header& header);
  // Calls `write` and logs it, unless a write of this client with this number
  // or a later one has succeeded. Client 0 has no such memory. `write` gets the
  // number of the last that did. It may set `answer`, and so does a repeat.
  // If it is a step, it leaves the gradients that it applied in `step`.
  void Write(int64_t client, int64_t sequence,
             absl::FunctionRef<void(int64_t last)> write,
             int64_t* answer = nullptr, const calls::Apply* step = nullptr);

  // Before the table is served: takes its checkpoint, then the log's entries
  // for it.
  void Load(const ByteSource& checkpoint, int64_t mark, const Threads& threads);
  void Replay(const pb::LogEntry& logged, const Ledger& entry,
              const ByteSource& rows, const Threads& threads);
  int64_t position();

  // Writes a checkpoint's rows. Writers wait only until it has begun.
  using SaveRows = absl::FunctionRef<void(ByteSink)>;
  // Calls `save`, if the table has changed since the last call that succeeded.
  // `save` may use the ledger once it has saved the rows.
  void SaveIfChanged(absl::FunctionRef<void(SaveRows, const Ledger&)> save,
                     const Threads& threads);

 private:
  void Log(int64_t client, int64_t sequence, int64_t last_removal,
           const calls::Apply* step)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(write_mutex_);

  const std::shared_ptr<Table> table_;
  const TableOptions& options_ = table_->options();
  LocalStore& store_ = *table_->local();
  const int64_t id_;
  WriteLog* const log_;
  Receipts receipts_;

  absl::Mutex write_mutex_;
  absl::Status refusal_ ABSL_GUARDED_BY(write_mutex_);
  // The last entry of the log for this table, and the mark of its rows. That is
  // the same number, unless somebody has put their own file in its place.
  int64_t position_ ABSL_GUARDED_BY(write_mutex_);
  int64_t mark_ ABSL_GUARDED_BY(write_mutex_) = 0;
  // What the next entry follows: the mark, or the fingerprint of a checkpoint
  // without one. Unknown once such a checkpoint has been written anew.
  std::optional<int64_t> follows_ ABSL_GUARDED_BY(write_mutex_) = 0;
  // The entries up to this one are in the checkpoint that was loaded.
  int64_t loaded_ ABSL_GUARDED_BY(write_mutex_) = 0;
  // How many writes there have been, and how many of them a checkpoint holds.
  int64_t writes_ ABSL_GUARDED_BY(write_mutex_) = 0;
  int64_t saved_writes_ ABSL_GUARDED_BY(write_mutex_) = 0;
};

}  // namespace carls
