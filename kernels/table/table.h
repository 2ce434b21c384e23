#ifndef CARLS_KERNELS_TABLE_TABLE_H_
#define CARLS_KERNELS_TABLE_TABLE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kernels/table/gradient.h"
#include "kernels/table/options.h"
#include "kernels/table/store.h"

namespace carls {

// One user's side of a table: a store, and the step that waits to be applied to
// it. A backward pass only queues its gradients. The next use of the store
// applies them together, so a table that a model uses several times takes one
// step, as a dense variable does. Safe to call from many threads.
class Table {
 public:
  Table(TableOptions options, std::unique_ptr<Store> store)
      : options_(std::move(options)), store_(std::move(store)) {}

  const TableOptions& options() const { return options_; }

  // The store, with the waiting step applied. A step that the store
  // refuses is discarded.
  absl::StatusOr<Store*> Current(const Threads& threads);

  // For a forward pass to pass on to its Gradient.
  int64_t NextTicket() { return tickets_++; }

  // A gradient that is not finite discards the waiting step, and what is still
  // to come from the same backward pass. That is an error, unless the loss was
  // scaled up: then overflow is routine, and the result is false. `run` tells
  // the executions of graphs apart, and is 0 outside one.
  absl::StatusOr<bool> Queue(Gradient gradient, float loss_scale, int64_t run,
                             const Threads& threads);

  // Says that the model's optimizer took its step. Keras skips that step if any
  // scaled gradient overflows, the table's or not. So from the first such call
  // on, scaled gradients join the waiting step only at the next one.
  void Confirm();

 private:
  void ReleaseHeld() ABSL_EXCLUSIVE_LOCKS_REQUIRED(queue_mutex_);

  const TableOptions options_;
  const std::unique_ptr<Store> store_;
  std::atomic<int64_t> tickets_ = 0;

  // Held while a step is applied, so that nobody reads past it.
  absl::Mutex apply_mutex_ ABSL_ACQUIRED_BEFORE(queue_mutex_);
  absl::Mutex queue_mutex_;
  std::vector<Gradient> waiting_ ABSL_GUARDED_BY(queue_mutex_);
  int64_t failed_run_ ABSL_GUARDED_BY(queue_mutex_) = 0;
  // Scaled gradients with a lower ticket belong to a step that overflowed.
  int64_t skipped_tickets_ ABSL_GUARDED_BY(queue_mutex_) = 0;
  bool confirming_ ABSL_GUARDED_BY(queue_mutex_) = false;
  // Gradients that await Confirm, and the loss scale that they had.
  std::vector<Gradient> held_ ABSL_GUARDED_BY(queue_mutex_);
  float held_scale_ ABSL_GUARDED_BY(queue_mutex_) = 1;
  // Tickets from this one on belong to a later backward pass than `held_`.
  int64_t held_tickets_ ABSL_GUARDED_BY(queue_mutex_) = 0;
};

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_TABLE_H_
