// Each round makes valid inputs for one table, and tries mutations of them.
#pragma once

#include "sanitize/common/rounds.h"

namespace carls::sanitize {

// Saved tables, and a server's data directory. What loads is used.
void FuzzTableFiles(Round& round);
// What a server is sent, for every method of the service.
void FuzzRequests(Round& round);
// What a client is sent.
void FuzzReplies(Round& round);

// Offers, sharded saves, and the gradients that replicas exchange.
void FuzzShards(Round& round);

}  // namespace carls::sanitize
