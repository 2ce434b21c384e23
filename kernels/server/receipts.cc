#include "kernels/server/receipts.h"

#include <algorithm>
#include <utility>

namespace carls {

Receipts::Receipt Receipts::Open(int64_t client) {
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

void Receipts::Set(int64_t client, Receipt receipt) {
  absl::MutexLock lock(mutex_);
  entries_[client] = {receipt, ++uses_};
}

bool Receipts::TakeLoss(int64_t client, int64_t acknowledged) {
  absl::MutexLock lock(mutex_);
  // It may have been forgotten.
  if (entries_.size() >= kRemembered && !entries_.contains(client))
    return false;
  int64_t& sequence = entries_[client].receipt.sequence;
  return std::exchange(sequence, std::max(sequence, acknowledged)) <
         acknowledged;
}

std::vector<Ledger::LastWrite> Receipts::List() const {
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

void Receipts::Add(const std::vector<Ledger::LastWrite>& writes) {
  for (const auto [client, sequence] : writes) Set(client, {sequence});
}

}  // namespace carls
