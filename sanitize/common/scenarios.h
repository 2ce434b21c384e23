// Many threads that do everything to one table at once.
#pragma once

#include "sanitize/common/rounds.h"

namespace carls::sanitize {

void ShareTable(Round& round);

// They search by its index, and write between their searches.
void ShareIndex(Round& round);

// Through several clients, while the server saves to its data directory and is
// restarted from it.
void ShareServer(Round& round);

}  // namespace carls::sanitize
