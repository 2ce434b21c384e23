#include "kernels/rows/budget.h"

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

void Budget::Share::Resize(int64_t bytes, bool may_refuse) {
  if (budget_ == nullptr || bytes == bytes_) return;
  absl::MutexLock lock(budget_->mutex_);
  const int64_t total = budget_->used_ - bytes_ + bytes;
  if (may_refuse && bytes > bytes_ && total > budget_->limit_) {
    Fail(Code::kResourceExhausted, "The tables would grow to ", total,
         " bytes, but ", budget_->reason_, ". Nothing was changed.");
  }
  budget_->used_ = total;
  bytes_ = bytes;
}

}  // namespace carls
