#include "kernels/server/keeper.h"

#include <algorithm>

#include "absl/log/log.h"
#include "kernels/platform/clock.h"

namespace carls {

Keeper::Keeper(const std::string& path, Periods periods, Catalog& catalog,
               const Threads& threads)
    : periods_(periods),
      catalog_(catalog),
      log_(path, periods.sync == absl::ZeroDuration()),
      directory_(path, catalog, log_, threads) {}

void Keeper::Start() {
  directory_.Open();
  compactor_ = std::thread(&Keeper::CompactUntilStopped, this);
  if (periods_.sync <= absl::ZeroDuration()) return;
  syncer_ = std::thread([this] {
    // Twice in a period, since a sync itself takes time.
    while (!TheClock().Sleep(periods_.sync / 2, stop_syncer_)) log_.Sync();
  });
}

void Keeper::StopThreads() {
  stop_syncer_.Cancel();
  stop_compactor_.Cancel();
  for (std::thread* thread : {&syncer_, &compactor_}) {
    if (thread->joinable()) thread->join();
  }
}

// Bounds the disk that the log takes, and the time to start after a crash.
bool Keeper::IsLogLarge() const {
  constexpr int64_t kLeastBytes = 256 << 20;
  int64_t bytes = kLeastBytes;
  if (log_.size() <= kLeastBytes) return false;
  for (const Catalog::Entry& table : catalog_.All())
    bytes += 2 * table->Describe().bytes;
  return log_.size() > static_cast<uint64_t>(bytes);
}

void Keeper::CompactUntilStopped() {
  Clock& clock = TheClock();
  const absl::Duration look_every =
      std::min(periods_.save, absl::Milliseconds(100));
  absl::Time due = clock.Now() + periods_.save, retry = absl::InfinitePast();
  while (!clock.Sleep(look_every, stop_compactor_)) {
    const absl::Time start = clock.Now();
    if (start < due &&
        (start < retry || (log_.trouble().ok() && !IsLogLarge())))
      continue;
    const absl::Status status = StatusOf([&] { directory_.Compact(); });
    due = clock.Now() + periods_.save;
    if (status.ok()) continue;
    LOG(ERROR) << "The tables are still served, and will be saved later. "
               << status.message();
    retry = clock.Now() + absl::Seconds(1) + 4 * (clock.Now() - start);
  }
}

void Keeper::Finish() {
  StopThreads();
  directory_.Compact();
}

}  // namespace carls
