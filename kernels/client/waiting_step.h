#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "absl/types/span.h"
#include "kernels/base/threads.h"
#include "kernels/model/gradient.h"

namespace carls {

// Names one call of a forward pass, so that the end of a backward pass can find
// the gradient of that call. carls_ops/_training/tickets.py makes them.
struct Ticket {
  // Whether a tape records the call.
  bool recorded() const { return bits & 1; }
  // Whether the table was frozen for it.
  bool frozen() const { return bits & 2; }
  // 0 in a loaded SavedModel that a tape outside it differentiates.
  int64_t id() const { return bits >> 2; }
  // The caller's number, or 0. Ops run on threads of TensorFlow's choosing.
  int64_t thread() const { return bits >> 40; }

  int64_t bits = 0;
};

// How a model's optimizer bends one step. See calls::Apply.
struct Steering {
  float scale = 1;
  float rate_factor = 1;
  float decay = 0;
};

struct Step {
  std::vector<Gradient> gradients;
  Steering steering = {};
};

// The gradients that one user of a table has yet to apply. Safe to call from
// many threads.
//
// A backward pass *stages* its gradients, and at its end takes them out again.
// Those that are to train then make a step that is *ready*, or else they
// *wait*: for apply_gradients, for other replicas, or for the optimizer of the
// layer that owns them. That optimizer *gathers* them, perhaps over several
// batches, and makes them a step.
class WaitingStep {
 public:
  using Owners = absl::Span<const int64_t>;
  using Reader = absl::FunctionRef<void(absl::Span<const Gradient>)>;

  // For a forward pass to pass on to its Gradient.
  int64_t NextPass() { return passes_++; }

  // Also measures it.
  void Stage(Ticket ticket, Gradient gradient, const Threads& threads);
  std::vector<Gradient> Unstage(Ticket ticket);

  // From here on, gradients are measured and finite.
  void MakeReady(Step step);
  // Those that are `held` go to their optimizer alone. Else it gets them only
  // if it comes before TakeSteps.
  void Wait(std::vector<Gradient> gradients, bool held = false);
  // For a new pass of the same sender: what is still held then waits, or goes.
  void Release(Sender sender, bool keep);
  // Drops what waits, but for what is known to be another thread's.
  void DiscardOf(int64_t thread);

  // `optimizer` is any number that tells it from others.
  void Gather(int64_t optimizer, Owners owners, float scale,
              const Threads& threads);
  void ReleaseGathered(int64_t optimizer, Steering steering);
  void DiscardUngathered(Owners owners);

  // The ready steps, and then what waits and is not held, as one more. A step
  // has its gradients in the order of their forward passes.
  std::vector<Step> TakeSteps(float scale_of_waiting = 1);
  // What `optimizer` has gathered, or without one what waits and is not held.
  void Read(std::optional<int64_t> optimizer, Reader read);
  void ReplaceWaiting(std::vector<Gradient> others);
  // What waits, and no other replica has.
  std::vector<Gradient> TakeOwn();

 private:
  struct Staged {
    std::vector<Gradient> gradients;
    absl::Time latest;
  };

  std::vector<Gradient> TakeOf(Owners owners)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::atomic<int64_t> passes_ = 0;

  absl::Mutex mutex_;
  std::map<int64_t, Staged> staged_ ABSL_GUARDED_BY(mutex_);
  std::vector<Step> ready_ ABSL_GUARDED_BY(mutex_);
  std::vector<Gradient> waiting_ ABSL_GUARDED_BY(mutex_);
  std::vector<Gradient> held_ ABSL_GUARDED_BY(mutex_);
  std::map<int64_t, std::vector<Gradient>> gathered_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace carls
