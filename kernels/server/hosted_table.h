#ifndef CARLS_KERNELS_SERVER_HOSTED_TABLE_H_
#define CARLS_KERNELS_SERVER_HOSTED_TABLE_H_

#include <cstdint>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "generated/protos.h"
#include "kernels/model/options.h"
#include "kernels/rows/budget.h"
#include "kernels/rows/removal_log.h"
#include "kernels/store/local_store.h"
#include "kernels/store/store.h"

namespace carls {

// What a server must remember of a table beside its state.
struct Ledger {
  struct LastWrite {
    int64_t client;
    int64_t sequence;
  };

  int64_t table_id;
  std::vector<LastWrite> writes;
  RemovalLog::State removals = {};
};

// A table on a server: a store, and the last write of each client.
class HostedTable {
 public:
  HostedTable(const TableOptions& options, const Ledger& ledger,
              std::shared_ptr<Budget> budget);

  const TableOptions& options() const { return options_; }
  int64_t id() const { return id_; }
  pb::TableInfo Describe();

  // For reads. Every change goes through Write.
  Store& store() { return store_; }

  // Calls `write`, unless a write of this client with this number or a later
  // one has succeeded. Client 0 has no such memory. `write` gets the number
  // of the last that did.
  absl::Status Write(int64_t client, int64_t sequence,
                     absl::FunctionRef<absl::Status(int64_t last)> write);

  // Calls `save` with writers held off, if the table has changed since the last
  // call that succeeded.
  absl::Status SaveIfChanged(
      absl::FunctionRef<absl::Status(const Ledger&)> save);

 private:
  struct Receipt {
    int64_t sequence;
    absl::Time time;
  };

  void ForgetOldClients() ABSL_EXCLUSIVE_LOCKS_REQUIRED(write_mutex_);

  const TableOptions options_;
  const int64_t id_;
  LocalStore store_;

  absl::Mutex write_mutex_;
  bool changed_ ABSL_GUARDED_BY(write_mutex_) = false;
  absl::flat_hash_map<int64_t, Receipt> receipts_ ABSL_GUARDED_BY(write_mutex_);
};

}  // namespace carls

#endif  // CARLS_KERNELS_SERVER_HOSTED_TABLE_H_
