#include "kernels/table/waiting_step.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace carls {

absl::StatusOr<bool> WaitingStep::Queue(Gradient gradient, float loss_scale,
                                        int64_t run, const Threads& threads) {
  const bool scaled = loss_scale > 1;
  if (scaled) gradient.Scale(1 / loss_scale);
  gradient.Measure(threads);
  absl::MutexLock lock(mutex_);
  if (gradient.ticket >= held_.tickets) {
    // No Confirm came. Keras lowers the scale when it skips a step; at the same
    // scale, the gradients are being accumulated.
    if (loss_scale < held_.loss_scale) held_.gradients.clear();
    ReleaseHeld();
  }
  if (scaled && gradient.ticket < skipped_tickets_) return false;
  if (absl::Status status = gradient.CheckFinite(table_name_); !status.ok()) {
    waiting_.clear();
    held_.gradients.clear();
    if (scaled) {
      skipped_tickets_ = tickets_;
      return false;
    }
    failed_run_ = run;
    return status;
  }
  if (scaled && confirming_) {
    held_.gradients.push_back(std::move(gradient));
    held_.loss_scale = loss_scale;
    held_.tickets = tickets_;
  } else if (run == 0 || run != failed_run_) {
    waiting_.push_back(std::move(gradient));
  }
  return true;
}

void WaitingStep::Confirm() {
  absl::MutexLock lock(mutex_);
  confirming_ = true;
  ReleaseHeld();
}

void WaitingStep::ReleaseHeld() {
  std::move(held_.gradients.begin(), held_.gradients.end(),
            std::back_inserter(waiting_));
  held_.gradients.clear();
}

void WaitingStep::Sort() {
  std::stable_sort(
      waiting_.begin(), waiting_.end(),
      [](const Gradient& a, const Gradient& b) { return a.ticket < b.ticket; });
}

std::vector<Gradient> WaitingStep::Exchange(std::vector<Gradient> others) {
  absl::MutexLock lock(mutex_);
  Sort();
  return std::exchange(waiting_, std::move(others));
}

void WaitingStep::Read(
    absl::FunctionRef<void(absl::Span<const Gradient>)> read) {
  absl::MutexLock lock(mutex_);
  Sort();
  read(waiting_);
}

}  // namespace carls
