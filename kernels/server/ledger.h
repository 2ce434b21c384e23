#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "generated/protos.h"
#include "kernels/rows/removal_log.h"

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
  // The number of the last entry of the log that it accounts for.
  int64_t position = 0;
};

pb::Ledger MessageOf(Ledger ledger);
Ledger LedgerOf(pb::Ledger message);

void WriteLedger(const std::string& path, Ledger ledger);
// Nothing if there is no such file.
std::optional<Ledger> ReadLedger(const std::string& path);

}  // namespace carls
