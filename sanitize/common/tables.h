// Tables of both kinds, and a server for them.
#pragma once

#include <filesystem>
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

// A third of the tables are on disk, where all but their keys is evicted at
// every chance.
inline Client LocalTable(TableOptions options, bool auto_apply) {
  if (options.seed % 3 == 0) {
    constexpr int64_t kMaxMemory = 48 << 20;
    options.disk = std::make_shared<Disk>(
        std::filesystem::temp_directory_path(), kMaxMemory);
    options.disk->cached = kMaxMemory;
  }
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
