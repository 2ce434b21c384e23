// Sends the steps that still wait on remote tables when a table, a server or
// the process ends. Nobody is there to catch an error, so it is logged.
#pragma once

#include <memory>
#include <string>
#include <thread>

#include "absl/base/no_destructor.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/log/log.h"
#include "kernels/client/client.h"
#include "kernels/io/interrupts.h"
#include "kernels/platform/guarded.h"
#include "kernels/remote/remote_store.h"
#include "kernels/service/transport.h"

namespace carls {

struct Watched {
  absl::Status Send(bool brief, Cancellation* cancellation = nullptr) const {
    store->SetBrief(brief);
    const absl::Status status =
        Guarded([&] { table->Flush(Threads().With(cancellation)); });
    store->SetBrief(false);
    return status;
  }

  void Report(const absl::Status& status) const {
    if (!status.ok())
      LOG(ERROR) << "Table \"" << table->options().name
                 << "\" could not send its last step. " << status.message();
  }

  std::shared_ptr<Client> table;
  RemoteStore* store;
};

struct WatchedTables {
  absl::Mutex mutex;
  absl::flat_hash_map<Client*, Watched> all ABSL_GUARDED_BY(mutex);
};

inline absl::NoDestructor<WatchedTables> watched;

inline void Finish(const Watched& entry, const absl::Status& status) {
  entry.Report(status);
  absl::MutexLock lock(watched->mutex);
  watched->all.erase(entry.table.get());
}

// `store` is the table's.
inline void WatchTable(std::shared_ptr<Client> table, RemoteStore* store) {
  absl::MutexLock lock(watched->mutex);
  watched->all[table.get()] = {table, store};
}

// Sends the step of a table that its user has dropped. If the server is away,
// that goes on in the background.
inline void RetireTable(Client* table) {
  // The step is the parent's to send, and a connection cannot even be closed.
  if (IsForkedFromGrpc()) return;
  const Watched entry = [&] {
    absl::MutexLock lock(watched->mutex);
    return watched->all.at(table);
  }();
  const bool was_away = entry.store->is_away();
  const absl::Status status = entry.Send(true);
  if (was_away || !IsUnanswered(status)) return Finish(entry, status);
  std::thread([entry] { Finish(entry, entry.Send(false)); }).detach();
}

// Waits as any call would, but not twice for one server that is away.
inline void SendLastSteps(absl::FunctionRef<bool(const RemoteStore&)> wanted) {
  if (IsForkedFromGrpc()) return;
  const auto tables = [] {
    absl::MutexLock lock(watched->mutex);
    return watched->all;
  }();
  absl::flat_hash_set<std::string> away;
  for (const auto& [key, entry] : tables) {
    if (entry.store->is_away()) away.insert(entry.store->address());
  }
  Interruptible call;
  for (const auto& [key, entry] : tables) {
    if (!wanted(*entry.store)) continue;
    const std::string& address = entry.store->address();
    entry.Report(entry.Send(away.contains(address), &call.cancellation()));
    if (entry.store->is_away()) away.insert(address);
  }
}

}  // namespace carls
