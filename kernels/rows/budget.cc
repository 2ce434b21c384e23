#include "kernels/rows/budget.h"

#include "kernels/base/direct_file.h"
#include "kernels/base/limits.h"
#include "kernels/rows/paged_array.h"
#include "kernels/rows/rows.h"

namespace carls {

void Budget::SetLimit(int64_t bytes, std::string reason) {
  absl::MutexLock lock(mutex_);
  limit_ = bytes;
  reason_ = std::move(reason);
}

void Budget::Share::Prepare(const Rows& rows) { Resize(rows.bytes()); }

void Budget::Share::Observe(const Rows& rows, const ChangeSet&) {
  StatusOf([&] { Resize(rows.bytes()); }).IgnoreError();
}

void Budget::Share::Resize(int64_t bytes) {
  if (budget_ == nullptr || bytes == bytes_) return;
  absl::MutexLock lock(budget_->mutex_);
  const int64_t total = budget_->used_ - bytes_ + bytes;
  if (refuses_ && bytes > bytes_ && total > budget_->limit_) {
    Fail(Code::kResourceExhausted, "The tables would grow to ", total,
         " bytes, but ", budget_->reason_, ". Nothing was changed.");
  }
  budget_->used_ = total;
  bytes_ = bytes;
}

Disk::Disk(std::string directory, int64_t max_memory)
    : directory_(std::move(directory)), max_memory_(max_memory) {
  CheckRange("max_memory", max_memory, 16 << 10, INT64_MAX);
  DirectFile::Tidy(directory_);
  Limit();
}

void Disk::Limit() {
  budget_->SetLimit(
      max_memory_ - max_memory_ / 32,
      absl::StrCat("max_memory is ", max_memory_,
                   ", and the cache needs a 32nd of that. A row on disk keeps "
                   "up to 47 bytes in memory, or 63 with string keys, and 6 "
                   "more once it is searched"));
}

void Disk::CheckFits(absl::string_view what, double bytes) const {
  if (bytes > std::max<int64_t>(max_memory_, 64 << 20))
    Fail(Code::kResourceExhausted, what, " needs ", static_cast<int64_t>(bytes),
         " bytes of rows in memory, but max_memory is ", max_memory_, ".");
}

void Disk::Enlist(const std::shared_ptr<Pager>& pager) {
  const std::lock_guard lock(listing_);
  pagers_.erase(std::remove_if(pagers_.begin(), pagers_.end(),
                               [](const auto& old) { return old.expired(); }),
                pagers_.end());
  pagers_.push_back(pager);
}

void Disk::Settle() try {
  if (Excess() <= 0 || SharedLock::IsHeld()) return;
  // Another thread's writing stops this one only once it is far behind.
  std::unique_lock turn(settling_, std::try_to_lock);
  if (!turn && Excess() < max_memory_ / 64) return;
  if (!turn) turn.lock();
  std::unique_lock listing(listing_);
  const auto pagers = pagers_;
  listing.unlock();
  for (const bool only_unused : {true, false}) {
    for (bool more = true; more && Excess() > 0;) {
      more = false;
      for (const std::weak_ptr<Pager>& listed : pagers) {
        if (const auto pager = listed.lock()) more |= pager->Shed(only_unused);
      }
    }
  }
} catch (const std::bad_alloc&) {
  // The next call tries again.
}

}  // namespace carls
