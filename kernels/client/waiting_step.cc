#include "kernels/client/waiting_step.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/algorithm/container.h"

namespace carls {

namespace {

// Whether a graph held both passes, and so the whole of the backward one.
bool IsWholePass(Origin origin, Sender sender) {
  return sender.run != 0 && sender.run == origin.run;
}

// A graph may not know the thread that called it. But if one pass was whole
// and the two overlapped in time, they had different threads.
bool IsOfAnotherThread(const Gradient& gradient, Origin origin, Sender sender) {
  if (gradient.sender.thread != 0 && sender.thread != 0)
    return gradient.sender.thread != sender.thread;
  return gradient.sender.run != sender.run &&
         gradient.arrival > origin.pass_number &&
         (IsWholePass(gradient.origin, gradient.sender) ||
          IsWholePass(origin, sender));
}

}  // namespace

absl::StatusOr<bool> WaitingStep::Queue(Gradient gradient, float loss_scale,
                                        Sender sender, const Threads& threads) {
  const bool scaled = loss_scale > 1;
  if (scaled) gradient.Scale(1 / loss_scale);
  gradient.Measure(threads);
  absl::MutexLock lock(mutex_);
  if (!Receive(gradient.origin.pass_number, loss_scale)) return false;
  if (absl::Status status = gradient.CheckFinite(table_name_); !status.ok()) {
    DiscardFor(gradient.origin, loss_scale, sender);
    if (scaled) return false;
    return status;
  }
  gradient.sender = sender;
  gradient.arrival = passes_;
  if (scaled && confirming_) {
    held_.gradients.push_back(std::move(gradient));
    held_.loss_scale = loss_scale;
    held_.passes = passes_;
  } else if (!absl::c_linear_search(failed_runs_, sender.run)) {
    waiting_.push_back(std::move(gradient));
  }
  return true;
}

bool WaitingStep::Receive(int64_t pass_number, float loss_scale) {
  if (pass_number >= held_.passes) {
    // No Confirm came. Keras lowers the scale when it skips a step; at the same
    // scale, the gradients are being accumulated.
    if (loss_scale < held_.loss_scale) held_.gradients.clear();
    ReleaseHeld();
  }
  return !(loss_scale > 1 && pass_number < skipped_passes_);
}

void WaitingStep::DiscardFor(Origin origin, float loss_scale, Sender sender) {
  held_.gradients.clear();
  if (loss_scale > 1) {
    waiting_.clear();
    skipped_passes_ = passes_;
    return;
  }
  waiting_.erase(std::remove_if(waiting_.begin(), waiting_.end(),
                                [&](const Gradient& gradient) {
                                  return !IsOfAnotherThread(gradient, origin,
                                                            sender);
                                }),
                 waiting_.end());
  if (sender.run == 0) return;
  constexpr size_t kRemembered = 64;
  if (failed_runs_.size() == kRemembered) failed_runs_.pop_front();
  failed_runs_.push_back(sender.run);
}

void WaitingStep::Discard(Origin origin, float loss_scale, Sender sender) {
  absl::MutexLock lock(mutex_);
  if (Receive(origin.pass_number, loss_scale))
    DiscardFor(origin, loss_scale, sender);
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
      [](const Gradient& gradient) { return gradient.round != 0; });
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
  std::stable_sort(waiting_.begin(), waiting_.end(),
                   [](const Gradient& a, const Gradient& b) {
                     return a.origin.pass_number < b.origin.pass_number;
                   });
}

std::vector<Gradient> WaitingStep::Replace(std::vector<Gradient> others) {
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
