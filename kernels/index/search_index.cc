#include "kernels/index/search_index.h"

#include <mutex>
#include <numeric>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "kernels/base/memory.h"
#include "kernels/base/threads.h"
#include "kernels/index/upkeep.h"

namespace carls {

void SearchIndex::Reset() {
  cells_.reset();
  divided_ = unfinished_ = false;
  placed_ = until_refit_ = bytes_ = 0;
  evidence_.Forget();
}

void SearchIndex::Observe(const Rows& rows, const ChangeSet& changes) {
  ++version_;
  if (changes.replaced || changes.shrunk) {
    replaced_ = true;
    kept_ = 0;
    stale_ = {};
    // The memory goes now, unless a search is using it.
    const std::unique_lock turn(turn_, std::try_to_lock);
    const std::unique_lock alone(cells_mutex_, std::try_to_lock);
    if (turn && alone) Reset();
  }
  kept_ = std::min(kept_, rows.size());
  if (kept_ == 0) return;
  const auto mark = [this](RowId row) {
    if (row != kNoRow && row < kept_) stale_.Add(row);
  };
  for (absl::Span<const RowId> list : changes.rewritten)
    std::for_each(list.begin(), list.end(), mark);
  // Another row has taken its number.
  for (const RemovedRow& removed : changes.removed) mark(removed.row);
}

void SearchIndex::Read(absl::Mutex& mutex,
                       absl::FunctionRef<const Instant&()> now, Use wanted,
                       const Threads& threads, User use) {
  absl::ReleasableMutexLock turn(turn_);
  std::optional<SharedLock> table(std::in_place, mutex);
  const Instant& rows = now();
  const bool divide = wanted.divided && IsWorthDividing(rows.size());
  if (!wanted.cosine) serves_dot_ = true;
  replaced_ |= serves_dot_ && cells_ && cells_->frame().wide_bands;
  const RowId size = rows.size(), kept = std::min(kept_, placed_);
  Lag lag = {placed_, kept, stale_.List(kept)};
  const size_t behind = lag.rows.size() + (size - kept);
  const bool usable =
      cells_ && !replaced_ && !unfinished_ && (divided_ || !divide);
  const bool current = usable && behind == 0 && placed_ == size;
  // Past this much, each search would take about as long as an exact one.
  const bool lags = usable && !current && behind <= 1024 + size / size_t{16} &&
                    (long_readers_ > 0 || wanted.is_optional);
  if (lags) {
    for (RowId row = kept; row < size; ++row) lag.rows.push_back(row);
  } else if (!current) {
    if (wanted.is_optional) return;
    stale_.Reserve(size);
    stale_.Clear();
    kept_ = size;
    const bool replaced = std::exchange(replaced_, false);
    table.reset();
    absl::MutexLock alone(cells_mutex_);
    Refresh(rows, std::move(lag), replaced, divide, threads);
    if (unfinished_ || placed_ < size) throw Cancelled();
  }
  table.reset();
  absl::ReaderMutexLock shared(cells_mutex_);
  long_readers_ += wanted.is_long;
  const absl::Cleanup leave = [&] { long_readers_ -= wanted.is_long; };
  turn.Release();
  use(*cells_, lags ? &lag : nullptr);
}

void SearchIndex::Refresh(const Instant& rows, Lag lag, bool replaced,
                          bool divide, const Threads& threads) {
  // Work that fails leaves nothing half done.
  absl::Cleanup start_over = [this] { Reset(); };
  if (replaced) Reset();
  auto& [placed, kept, changed] = lag;
  // Beside their codes: their places and any biases, and the lists that
  // dividing them takes.
  constexpr double kDividingBytes = 32;
  const double row_bytes = 4 + 4 * rows.has_bias();
  const size_t added = rows.size() - kept;
  if (!rows.disk())
    CheckGrowth(
        added * (simd::BlockBytes(rows.dim()) / simd::kBlockRows + row_bytes) +
            (divide && !divided_) * kDividingBytes * rows.size(),
        "Searching this table");
  // A row of denormals still has a direction.
  const ScopedFloatMode keep_denormals(FE_DFL_ENV);

  if ((until_refit_ -= changed.size() + added) <= 0) {
    Frame frame = Frame::Fit(rows, !serves_dot_);
    if (!cells_ || frame.Outdates(cells_->frame())) {
      Reset();
      kept = 0;
      changed.clear();
      cells_.emplace(rows, std::move(frame), true);
    }
    until_refit_ = rows.size() / 2 + 1;
  }
  cells_->set_rows(rows);
  double change = (placed_ - kept) + (rows.size() - kept);
  while (placed_ > kept) cells_->Erase(--placed_);
  change += FollowChanges(*cells_, changed, random_, threads);
  // A call that is cancelled keeps what it has done. Else clients with a short
  // deadline would start over for ever.
  constexpr RowId kRowsAtOnce = 1 << 18;
  do {
    changed.resize(std::min(kRowsAtOnce, rows.size() - placed_));
    std::iota(changed.begin(), changed.end(), placed_);
    cells_->Insert(changed, threads);
    placed_ += changed.size();
    if (divide && rows.disk()) SplitHugeCells(*cells_, threads);
  } while (placed_ < rows.size() && !threads.IsCancelled());
  divided_ |= divide;
  if (divided_) unfinished_ = !TendCells(*cells_, threads);
  cells_->Tidy();

  evidence_.Age(change / (rows.size() + 1));
  bytes_ = cells_->bytes() + rows.size() / 8;  // With `stale_`.
  std::move(start_over).Cancel();
}

}  // namespace carls
