// Sends the steps that still wait on remote tables when a table, a server or
// the process ends. Nobody is there to catch an error, so it is logged.
#pragma once

#include <memory>

#include "absl/functional/function_ref.h"
#include "kernels/client/client.h"
#include "kernels/remote/remote_store.h"

namespace carls {

// `store` is the table's.
void WatchTable(std::shared_ptr<Client> table, RemoteStore* store);
// Sends the step of a table that its user has dropped. If the server is away,
// that goes on in the background.
void RetireTable(Client* table);

// Waits as any call would, but not twice for one server that is away.
void SendLastSteps(absl::FunctionRef<bool(const RemoteStore&)> wanted);

}  // namespace carls
