// Calls that reach the server's methods on the caller's own thread.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kernels/service/transport.h"

namespace carls::sanitize {

using Messages = std::vector<std::string>;

struct Answer {
  absl::Status status;
  Messages replies;
};

// Calls the server that is listening. There is one at a time.
Answer CallInMemory(absl::string_view method, const Messages& requests);

// These two may be set while no call is under way.

// What LoadTransport returns. At first, the one in memory.
extern const Transport* transport_in_use;
// What the clients of that one call. At first, CallInMemory.
extern std::function<Answer(absl::string_view method, const Messages& requests)>
    network;

}  // namespace carls::sanitize
