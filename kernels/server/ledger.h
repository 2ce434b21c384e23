#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "generated/protos.h"
#include "kernels/base/limits.h"
#include "kernels/io/files.h"
#include "kernels/rows/removal_log.h"
#include "kernels/service/codec.h"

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

inline void Carry(Codec::Mode mode, Ledger& ledger, pb::Ledger& message) {
  const TableOptions unused;
  Codec codec(mode, unused);
  codec.Value(message.table_id, ledger.table_id);
  codec.Array(message.writes, ledger.writes);
  codec.Array(message.removals, ledger.removals.entries);
  codec.Value(message.forgotten_removals, ledger.removals.forgotten);
  codec.Value(message.position, ledger.position);
}

inline pb::Ledger MessageOf(Ledger ledger) {
  pb::Ledger message;
  Carry(Codec::Mode::kWrite, ledger, message);
  return message;
}

inline Ledger LedgerOf(pb::Ledger message) {
  Ledger ledger;
  Carry(Codec::Mode::kRead, ledger, message);
  // Numbers must have room to rise.
  CheckRange("position", ledger.position, 0, kLargestCount);
  return ledger;
}

inline void WriteLedger(const std::string& path, Ledger ledger) {
  const std::string bytes(Serialize(MessageOf(std::move(ledger))));
  WriteAtomically(
      path, [&](ByteSink sink) { RecordWriter(sink, {}).Write({bytes}); });
}

// Nothing if there is no such file.
inline std::optional<Ledger> ReadLedger(const std::string& path) {
  const auto file = OpenIfThere(path);
  if (!file) return std::nullopt;
  uint64_t end = 0;
  const std::optional<Ledger> ledger = Attempt([&] {
    const std::string bytes = ReadNext(*file, end);
    return LedgerOf(Parse<pb::Ledger>(absl::Cord(bytes)));
  });
  if (ledger && end == file->size()) return ledger;
  Fail(Code::kDataLoss, path,
       " is damaged. It holds no rows: without it the server "
       "starts, and clients must open the table anew.");
}

// The last write of each recent client of a table. Safe to call from many
// threads.
class Receipts {
 public:
  struct Receipt {
    int64_t sequence = INT64_MIN;
    int64_t answer = 0;
  };

  // Makes room for the client, so that Set cannot fail.
  Receipt Open(int64_t client) {
    absl::MutexLock lock(mutex_);
    if (entries_.size() >= 2 * kRemembered) {
      std::vector<uint64_t> uses;
      for (const auto& [other, entry] : entries_) uses.push_back(entry.used);
      const auto cut = uses.end() - kRemembered;
      std::nth_element(uses.begin(), cut, uses.end());
      absl::erase_if(entries_,
                     [&](const auto& item) { return item.second.used < *cut; });
    }
    Entry& entry = entries_[client];
    entry.used = ++uses_;
    return entry.receipt;
  }

  void Set(int64_t client, Receipt receipt) {
    absl::MutexLock lock(mutex_);
    entries_[client] = {receipt, ++uses_};
  }

  // Whether the client knows of a later write than this does. If so, it will
  // not say so again.
  bool TakeLoss(int64_t client, int64_t acknowledged) {
    absl::MutexLock lock(mutex_);
    // It may have been forgotten.
    if (entries_.size() >= kRemembered && !entries_.contains(client))
      return false;
    int64_t& sequence = entries_[client].receipt.sequence;
    return std::exchange(sequence, std::max(sequence, acknowledged)) <
           acknowledged;
  }

  // The longest unused first, which is the order in which they are forgotten.
  std::vector<Ledger::LastWrite> List() const {
    absl::MutexLock lock(mutex_);
    std::vector<std::pair<uint64_t, int64_t>> clients;
    for (const auto& [client, entry] : entries_)
      clients.emplace_back(entry.used, client);
    std::sort(clients.begin(), clients.end());
    std::vector<Ledger::LastWrite> writes;
    for (const auto& [used, client] : clients)
      writes.push_back({client, entries_.at(client).receipt.sequence});
    return writes;
  }

  void Add(const std::vector<Ledger::LastWrite>& writes) {
    for (const auto [client, sequence] : writes) Set(client, {sequence});
  }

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
