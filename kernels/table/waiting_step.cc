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
  if (!Receive(gradient.ticket, loss_scale)) return false;
  if (absl::Status status = gradient.CheckFinite(table_name_); !status.ok()) {
    DiscardAll(loss_scale, run);
    if (scaled) return false;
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

bool WaitingStep::Receive(int64_t ticket, float loss_scale) {
  if (ticket >= held_.tickets) {
    // No Confirm came. Keras lowers the scale when it skips a step; at the same
    // scale, the gradients are being accumulated.
    if (loss_scale < held_.loss_scale) held_.gradients.clear();
    ReleaseHeld();
  }
  return !(loss_scale > 1 && ticket < skipped_tickets_);
}

void WaitingStep::DiscardAll(float loss_scale, int64_t run) {
  waiting_.clear();
  held_.gradients.clear();
  if (loss_scale > 1) {
    skipped_tickets_ = tickets_;
  } else {
    failed_run_ = run;
  }
}

void WaitingStep::Discard(int64_t ticket, float loss_scale, int64_t run) {
  absl::MutexLock lock(mutex_);
  if (Receive(ticket, loss_scale)) DiscardAll(loss_scale, run);
}

void WaitingStep::Append(std::vector<Gradient> gradients) {
  absl::MutexLock lock(mutex_);
  std::move(gradients.begin(), gradients.end(), std::back_inserter(waiting_));
}

std::vector<Gradient> WaitingStep::TakeOwn() {
  absl::MutexLock lock(mutex_);
  Sort();
  const auto first = std::stable_partition(
      waiting_.begin(), waiting_.end(),
      [](const Gradient& gradient) { return gradient.exchange != 0; });
  std::vector<Gradient> own(std::make_move_iterator(first),
                            std::make_move_iterator(waiting_.end()));
  waiting_.erase(first, waiting_.end());
  return own;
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
