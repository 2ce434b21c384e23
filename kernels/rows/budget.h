#pragma once

#include <atomic>
#include <limits>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "kernels/model/change_set.h"
#include "kernels/rows/observer.h"

namespace carls {

// A limit on the bytes that several tables hold together.
class Budget {
 public:
  // One table's part. Not synchronised.
  class Share final : public RowObserver {
   public:
    // Without a budget, there is no limit.
    explicit Share(std::shared_ptr<Budget> budget)
        : budget_(std::move(budget)) {}
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;
    ~Share() override { Resize(0); }  // Only growth can fail.

    void Prepare(const Rows& rows) override;
    void Observe(const Rows& rows, const ChangeSet&) override;

    // ResourceExhausted if that is growth, and past the limit.
    void Resize(int64_t bytes, bool may_refuse = true);
    bool trains_when_full() const {
      return budget_ != nullptr && budget_->trains_when_full_;
    }

   private:
    const std::shared_ptr<Budget> budget_;
    int64_t bytes_ = 0;
  };

  // It may be below what is held already. A refusal gives the `reason`.
  void SetLimit(int64_t bytes, std::string reason);
  // From now on, a step whose new keys do not fit goes on without them.
  void TrainWhenFull() { trains_when_full_ = true; }
  int64_t used() const { return used_; }

 private:
  std::atomic<bool> trains_when_full_ = false;
  absl::Mutex mutex_;
  int64_t limit_ ABSL_GUARDED_BY(mutex_) = std::numeric_limits<int64_t>::max();
  std::string reason_ ABSL_GUARDED_BY(mutex_);
  std::atomic<int64_t> used_ = 0;
};

}  // namespace carls
