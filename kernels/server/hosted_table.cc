#include "kernels/server/hosted_table.h"

#include <algorithm>
#include <vector>

#include "absl/time/clock.h"
#include "kernels/base/status.h"
#include "kernels/service/messages.h"
#include "kernels/store/calls.h"

namespace carls {

HostedTable::HostedTable(const TableOptions& options, const Ledger& ledger,
                         std::shared_ptr<Budget> budget)
    : options_(options),
      id_(ledger.table_id),
      store_(options, std::move(budget), ledger.removals) {
  for (const auto [client, sequence] : ledger.writes)
    receipts_[client] = {sequence, absl::Now()};
}

pb::TableInfo HostedTable::Describe() {
  calls::Describe call;
  store_.Run(call, {}).IgnoreError();  // A local store cannot fail at this.
  pb::TableInfo info =
      WriteInfo({options_.name, id_, options_.config, call.stats});
  info.last_removal = store_.LastRemoval();
  return info;
}

absl::Status HostedTable::Write(
    int64_t client, int64_t sequence,
    absl::FunctionRef<absl::Status(int64_t last)> write) {
  absl::MutexLock lock(write_mutex_);
  ForgetOldClients();
  // Made first, so that nothing can fail between the write and its receipt.
  Receipt& receipt =
      receipts_.try_emplace(client, Receipt{INT64_MIN, {}}).first->second;
  receipt.time = absl::Now();
  if (client != 0 && sequence <= receipt.sequence) return absl::OkStatus();
  CARLS_RETURN_IF_ERROR(write(client == 0 ? INT64_MIN : receipt.sequence));
  receipt.sequence = sequence;
  changed_ = true;
  return absl::OkStatus();
}

void HostedTable::ForgetOldClients() {
  constexpr size_t kRemembered = 1 << 16;
  if (receipts_.size() < 2 * kRemembered) return;
  std::vector<absl::Time> times;
  for (const auto& [client, receipt] : receipts_) times.push_back(receipt.time);
  const auto cut = times.end() - kRemembered;
  std::nth_element(times.begin(), cut, times.end());
  absl::erase_if(receipts_,
                 [&](const auto& entry) { return entry.second.time < *cut; });
}

absl::Status HostedTable::SaveIfChanged(
    absl::FunctionRef<absl::Status(const Ledger&)> save) {
  absl::MutexLock lock(write_mutex_);
  if (!changed_) return absl::OkStatus();
  // Oldest first, which is the order in which they are forgotten after a
  // restart.
  std::vector<std::pair<int64_t, Receipt>> receipts(receipts_.begin(),
                                                    receipts_.end());
  std::sort(receipts.begin(), receipts.end(), [](const auto& a, const auto& b) {
    return a.second.time < b.second.time;
  });
  Ledger ledger = {id_, {}, store_.Removals()};
  for (const auto& [client, receipt] : receipts)
    ledger.writes.push_back({client, receipt.sequence});
  CARLS_RETURN_IF_ERROR(save(ledger));
  changed_ = false;
  return absl::OkStatus();
}

}  // namespace carls
