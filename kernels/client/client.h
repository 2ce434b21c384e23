#pragma once

#include <memory>
#include <utility>

#include "kernels/client/waiting_step.h"
#include "kernels/format/records.h"
#include "kernels/model/options.h"
#include "kernels/model/stats.h"
#include "kernels/store/store.h"

namespace carls {

// One user's side of a table: a store, and the gradients that wait to be
// applied to it. Every use of the store first applies the steps that are due.
// Safe to call from many threads.
class Client {
 public:
  // Without `auto_apply`, only ApplyWaiting applies the step.
  Client(TableOptions options, std::shared_ptr<Store> store, bool auto_apply)
      : options_(std::move(options)),
        store_(std::move(store)),
        auto_apply_(auto_apply) {}

  const TableOptions& options() const { return options_; }
  bool auto_apply() const { return auto_apply_; }
  WaitingStep& waiting() { return waiting_; }

  // For a forward pass, once it has read the store.
  Origin NextOrigin() { return {waiting_.NextPass(), store_->LastRemoval()}; }

  // The Steering::rate_factor of the latest step.
  std::atomic<float>& rate_factor() { return rate_factor_; }

  // Applies every step that is due.
  void Flush(const Threads& threads) {
    auto_apply_ ? ApplyWaiting(1, threads) : store_->Settle(threads);
  }
  // Then runs one of store/calls.h.
  template <class Call>
  void Run(Call&& call, const Threads& threads) {
    Flush(threads);
    store_->Run(call, threads);
  }

  // Runs a read that leaves the step waiting, as a backward pass must.
  template <class Call>
  void Peek(Call&& call, const Threads& threads) {
    store_->Run(call, threads);
  }
  // As Flush, but a remote store may keep the step for its next call.
  void HandOver(const Threads& threads) {
    if (auto_apply_) ApplyWaiting(1, threads, true);
  }

  // A step that the store refuses is discarded.
  void ApplyWaiting(float scale, const Threads& threads, bool may_wait = false);
  // Of the waiting gradients summed by key, whether or not the key has a row.
  // With an `optimizer`, of those that it has gathered.
  double WaitingNorm(const Threads& threads,
                     std::optional<int64_t> optimizer = {});

  // Replicas in several processes make one step together in two moves. Each
  // takes out the gradients that it alone has, and then each is given what all
  // took, in one order. `id` tells the replicas apart, and is not 0.
  std::string TakeOwn(int64_t id);
  void QueueJoint(absl::string_view taken, const Threads& threads);

  // Returns the report of the first step since the last call, which is empty
  // unless that call asked for one.
  StepReport TakeReport(bool want_next, const Threads& threads);

  // As the store's, with the gradients that wait without `auto_apply`. They
  // come back with the optimizer's state, and replace those that wait now.
  void Save(calls::Save call, const Threads& threads);
  void Save(ByteSink sink, const Threads& threads) {
    Save(calls::Save{{}, sink}, threads);
  }
  void Restore(const calls::Restore& call, const Threads& threads);
  void Restore(const ByteSource& source, bool optimizer_state,
               const Threads& threads) {
    Restore({source, optimizer_state}, threads);
  }

  // Fails as Restore would, but changes nothing.
  void CheckRestore(const ByteSource& source, bool optimizer_state,
                    const Threads& threads) const;

 private:
  std::vector<Gradient> ReadWaiting(const ByteSource& source,
                                    bool optimizer_state,
                                    const Threads& threads) const;
  const TableOptions options_;
  const std::shared_ptr<Store> store_;
  const bool auto_apply_;
  WaitingStep waiting_;
  std::atomic<float> rate_factor_ = 1;

  // Held while a step is applied, so that nobody reads past it.
  absl::Mutex apply_mutex_;
  int64_t group_ ABSL_GUARDED_BY(apply_mutex_) = 0;
  int64_t rounds_ ABSL_GUARDED_BY(apply_mutex_) = 0;
  bool wants_report_ ABSL_GUARDED_BY(apply_mutex_) = false;
  StepReport report_ ABSL_GUARDED_BY(apply_mutex_);
};

}  // namespace carls
