#include "kernels/index/search_index.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "kernels/base/float_mode.h"
#include "kernels/base/memory.h"
#include "kernels/base/status.h"
#include "kernels/index/upkeep.h"

namespace carls {

void SearchIndex::Reset() {
  cells_.reset();
  divided_ = unfinished_ = false;
  placed_ = kept_ = until_refit_ = bytes_ = 0;
  stale_ = {};
  evidence_.Forget();
}

void SearchIndex::Observe(const Rows& rows, const ChangeSet& changes) {
  if (changes.replaced || changes.shrunk) Reset();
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

bool SearchIndex::IsCurrent(const Rows& rows, bool divide) const {
  return cells_ && !unfinished_ && (divided_ || !divide) && stale_.empty() &&
         kept_ == placed_ && kept_ == rows.size();
}

absl::Status SearchIndex::Read(const Rows& rows, bool divide,
                               const Threads& threads,
                               absl::FunctionRef<void(const Cells&)> use) {
  while (true) {
    if (absl::ReaderMutexLock lock(mutex_); IsCurrent(rows, divide)) {
      use(*cells_);
      return absl::OkStatus();
    }
    threads.ThrowIfCancelled();
    absl::MutexLock lock(mutex_);
    if (!IsCurrent(rows, divide))
      CARLS_RETURN_IF_ERROR(Refresh(rows, divide, threads));
  }
}

absl::Status SearchIndex::Refresh(const Rows& rows, bool divide,
                                  const Threads& threads) {
  // Beside their codes: their places, and the lists that dividing them takes.
  constexpr double kRowBytes = 4, kDividingBytes = 32;
  const size_t added = rows.size() - kept_;
  CARLS_RETURN_IF_ERROR(CheckGrowth(
      added * (simd::BlockBytes(rows.dim()) / simd::kBlockRows + kRowBytes) +
          (divide && !divided_) * kDividingBytes * rows.size(),
      "Searching this table"));
  // A row of denormals still has a direction.
  const ScopedFloatMode keep_denormals(FE_DFL_ENV);
  // Work that runs out of memory leaves nothing half done.
  absl::Cleanup start_over = [this] { Reset(); };

  std::vector<RowId> changed = stale_.Take(kept_);
  if ((until_refit_ -= changed.size() + added) <= 0) {
    Frame frame = Frame::Fit(rows);
    if (!cells_ || frame.Outdates(cells_->frame())) {
      Reset();
      changed.clear();
      cells_.emplace(rows, std::move(frame), true);
    }
    until_refit_ = rows.size() / 2 + 1;
  }
  double change = (placed_ - kept_) + (rows.size() - kept_);
  while (placed_ > kept_) cells_->Erase(--placed_);
  change += FollowChanges(*cells_, changed, random_, threads);
  // A call that is cancelled keeps what it has done. Else clients with a short
  // deadline would start over for ever.
  constexpr RowId kRowsAtOnce = 1 << 18;
  do {
    changed.resize(std::min(kRowsAtOnce, rows.size() - kept_));
    std::iota(changed.begin(), changed.end(), kept_);
    cells_->Insert(changed, threads);
    placed_ = kept_ += changed.size();
  } while (kept_ < rows.size() && !threads.IsCancelled());
  if (divided_ |= divide) unfinished_ = !TendCells(*cells_, threads);
  cells_->Tidy();

  stale_.Resize(kept_);
  evidence_.Age(change / (rows.size() + 1));
  bytes_ = cells_->bytes() + stale_.bytes();
  std::move(start_over).Cancel();
  return absl::OkStatus();
}

}  // namespace carls
