#ifndef CARLS_KERNELS_CLIENT_WAITING_STEP_H_
#define CARLS_KERNELS_CLIENT_WAITING_STEP_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/threads.h"
#include "kernels/model/gradient.h"

namespace carls {

// The gradients that one user of a table has yet to apply. Safe to call from
// many threads.
class WaitingStep {
 public:
  explicit WaitingStep(std::string table_name)
      : table_name_(std::move(table_name)) {}

  // For a forward pass to pass on to its Gradient.
  int64_t NextPass() { return passes_++; }

  // A gradient that is not finite discards the waiting step, but for what is
  // known to be another thread's, and what is still to come from the same
  // backward pass. That is an error, unless the loss was scaled up: then
  // overflow is routine, all is discarded, and the result is false.
  absl::StatusOr<bool> Queue(Gradient gradient, float loss_scale, Sender sender,
                             const Threads& threads);

  // Says that the model's optimizer took its step. Keras skips that step if any
  // scaled gradient overflows, the table's or not. So from the first such call
  // on, scaled gradients join the waiting step only at the next one.
  void Confirm();

  // Does to the waiting step what a gradient that is not finite would.
  void Discard(Origin origin, float loss_scale, Sender sender);

  // Adds gradients that are measured and finite.
  void Append(std::vector<Gradient> gradients);

  // These three give the gradients in the order of their passes.
  std::vector<Gradient> Replace(std::vector<Gradient> others = {});
  std::vector<Gradient> TakeOwn();  // Those that no other replica has.
  void Read(absl::FunctionRef<void(absl::Span<const Gradient>)> read);

 private:
  // Gradients that await Confirm.
  struct Held {
    std::vector<Gradient> gradients;
    float loss_scale = 1;
    // Passes from this one on belong to a later backward pass.
    int64_t passes = 0;
  };

  // Whether a gradient still counts: its step has not overflowed.
  bool Receive(int64_t pass_number, float loss_scale)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DiscardFor(Origin origin, float loss_scale, Sender sender)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReleaseHeld() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Sort() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string table_name_;
  std::atomic<int64_t> passes_ = 0;

  absl::Mutex mutex_;
  std::vector<Gradient> waiting_ ABSL_GUARDED_BY(mutex_);
  // The latest runs that failed. Their other gradients may still come.
  std::deque<int64_t> failed_runs_ ABSL_GUARDED_BY(mutex_);
  // Scaled gradients of earlier passes belong to a step that overflowed.
  int64_t skipped_passes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool confirming_ ABSL_GUARDED_BY(mutex_) = false;
  Held held_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace carls

#endif  // CARLS_KERNELS_CLIENT_WAITING_STEP_H_
