// Tables of both kinds, and a server for them.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "kernels/client/client.h"
#include "kernels/model/options.h"
#include "kernels/remote/remote_store.h"
#include "kernels/server/server.h"
#include "kernels/store/local_store.h"
#include "sanitize/common/expect.h"
#include "tests/cpp/memory_network.h"

namespace carls::sanitize {

// How clients reach servers, unless a driver puts gRPC in its place.
inline test::MemoryNetwork network;

inline Client LocalTable(const TableOptions& options, bool auto_apply) {
  return Client(options, std::make_unique<LocalStore>(options), auto_apply);
}

inline Client RemoteTable(const TableOptions& options, bool auto_apply,
                          const std::string& address) {
  auto store = std::make_unique<RemoteStore>(options, address, -1);
  store->Open({}, {});
  return Client(options, std::move(store), auto_apply);
}

// On a free port of this machine.
inline ServerOptions LoopbackServer() {
  ServerOptions options;
  options.host = "127.0.0.1";
  return options;
}

}  // namespace carls::sanitize
