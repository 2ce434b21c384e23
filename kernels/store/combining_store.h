#pragma once

#include <list>

#include "absl/synchronization/mutex.h"
#include "kernels/store/local_store.h"
#include "kernels/store/store.h"

namespace carls {

// Passes calls on to a store. The small exact searches that arrive during a
// scan share the next one, since a scan is bound by memory and not by its
// queries. A search that comes alone waits for nothing.
class CombiningStore final : public Store {
 public:
  // The scan of a smaller table is over before another thread could wake.
  static constexpr size_t kLeastValues = 1 << 21;

  CombiningStore(LocalStore& store, size_t dim,
                 size_t least_values = kLeastValues)
      : store_(store), dim_(dim), least_values_(least_values) {}

  int64_t LastRemoval() const override { return store_.LastRemoval(); }
  // How many searches have been answered by a scan that they shared.
  int64_t combined() const { return combined_; }

 private:
  struct Waiter {
    const calls::Search& call;
    bool taken = false;
    bool released = false;
    bool answered = false;
  };

  void Dispatch(calls::Any call, const Threads& threads) override;
  bool IsWorthCombining(const SearchRequest& request) const;
  void Search(const calls::Search& call, const Threads& threads);
  // `leader`, and those that can share its scan.
  std::vector<Waiter*> TakeBatch(Waiter& leader)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Scan(const std::vector<Waiter*>& batch, const Threads& threads);

  LocalStore& store_;
  const size_t dim_;
  const size_t least_values_;
  std::atomic<int64_t> combined_ = 0;

  absl::Mutex mutex_;
  std::list<Waiter*> waiting_ ABSL_GUARDED_BY(mutex_);
  bool scanning_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace carls
