#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "kernels/server/ledger.h"

namespace carls {

// The last write of each recent client of a table. Safe to call from many
// threads.
class Receipts {
 public:
  struct Receipt {
    int64_t sequence = INT64_MIN;
    int64_t answer = 0;
  };

  // Makes room for the client, so that Set cannot fail.
  Receipt Open(int64_t client);
  void Set(int64_t client, Receipt receipt);
  // Whether the client knows of a later write than this does. If so, it will
  // not say so again.
  bool TakeLoss(int64_t client, int64_t acknowledged);

  // The longest unused first, which is the order in which they are forgotten.
  std::vector<Ledger::LastWrite> List() const;
  void Add(const std::vector<Ledger::LastWrite>& writes);

 private:
  static constexpr size_t kRemembered = 1 << 16;

  struct Entry {
    Receipt receipt;
    uint64_t used;
  };

  mutable absl::Mutex mutex_;
  absl::flat_hash_map<int64_t, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  uint64_t uses_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace carls
