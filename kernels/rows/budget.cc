#include "kernels/rows/budget.h"

namespace carls {

void Budget::SetLimit(int64_t bytes, bool train_when_full) {
  trains_when_full_ = train_when_full;
  absl::MutexLock lock(mutex_);
  limit_ = bytes;
}

void Budget::Share::Resize(int64_t bytes) {
  if (budget_ == nullptr || bytes == bytes_) return;
  absl::MutexLock lock(budget_->mutex_);
  const int64_t total = budget_->used_ - bytes_ + bytes;
  if (bytes > bytes_ && total > budget_->limit_) {
    Fail(Code::kResourceExhausted, "The tables would grow to ", total,
         " bytes, but --max-memory is ", budget_->limit_,
         ". Nothing was changed.");
  }
  budget_->used_ = total;
  bytes_ = bytes;
}

}  // namespace carls
