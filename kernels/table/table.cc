#include "kernels/table/table.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "kernels/simd/vectors.h"
#include "kernels/table/status.h"

namespace carls {

absl::StatusOr<Store*> Table::Current(const Threads& threads) {
  absl::MutexLock apply_lock(apply_mutex_);
  std::vector<Gradient> step;
  {
    absl::MutexLock queue_lock(queue_mutex_);
    step.swap(waiting_);
  }
  if (step.empty()) {
    CARLS_RETURN_IF_ERROR(store_->Settle(threads));
  } else {
    std::stable_sort(step.begin(), step.end(),
                     [](const Gradient& a, const Gradient& b) {
                       return a.ticket < b.ticket;
                     });
    CARLS_RETURN_IF_ERROR(store_->Apply(step, threads));
  }
  return store_.get();
}

absl::StatusOr<bool> Table::Queue(Gradient gradient, float loss_scale,
                                  int64_t run, const Threads& threads) {
  const bool scaled = loss_scale > 1;
  if (scaled)
    simd::Scale(gradient.vectors.data(), 1 / loss_scale,
                gradient.vectors.size(), gradient.vectors.data());
  gradient.Measure(threads);
  absl::MutexLock lock(queue_mutex_);
  if (gradient.ticket >= held_tickets_) {
    // No Confirm came. Keras lowers the scale when it skips a step; at the same
    // scale, the gradients are being accumulated.
    if (loss_scale < held_scale_) held_.clear();
    ReleaseHeld();
  }
  if (scaled && gradient.ticket < skipped_tickets_) return false;
  if (absl::Status status = gradient.CheckFinite(options_.name); !status.ok()) {
    waiting_.clear();
    held_.clear();
    if (scaled) {
      skipped_tickets_ = tickets_;
      return false;
    }
    failed_run_ = run;
    return status;
  }
  if (scaled && confirming_) {
    held_.push_back(std::move(gradient));
    held_scale_ = loss_scale;
    held_tickets_ = tickets_;
  } else if (run == 0 || run != failed_run_) {
    waiting_.push_back(std::move(gradient));
  }
  return true;
}

void Table::Confirm() {
  absl::MutexLock lock(queue_mutex_);
  confirming_ = true;
  ReleaseHeld();
}

void Table::ReleaseHeld() {
  std::move(held_.begin(), held_.end(), std::back_inserter(waiting_));
  held_.clear();
}

}  // namespace carls
