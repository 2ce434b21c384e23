#pragma once

#include <atomic>
#include <limits>
#include <mutex>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "kernels/model/change_set.h"
#include "kernels/rows/rows.h"

namespace carls {

// A limit on the bytes that several tables hold together.
class Budget {
 public:
  // One table's part. Not synchronised.
  class Share final : public RowObserver {
   public:
    // Without a budget, there is no limit. Unless it `refuses`, it just counts.
    explicit Share(std::shared_ptr<Budget> budget, bool refuses = true)
        : budget_(std::move(budget)), refuses_(refuses) {}
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;
    ~Share() override { Resize(0); }  // Only growth can fail.

    void Prepare(const Rows& rows) override;
    void Observe(const Rows& rows, const ChangeSet&) override;

    // ResourceExhausted if that is growth, and past the limit.
    void Resize(int64_t bytes);
    bool trains_when_full() const {
      return budget_ != nullptr && budget_->trains_when_full_;
    }

   private:
    const std::shared_ptr<Budget> budget_;
    const bool refuses_;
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

class Pager;

// A directory for the rows of some tables, and the memory that they share. What
// cannot leave memory is claimed from the budget, and caches take the rest.
// Safe to call from many threads.
class Disk : public std::enable_shared_from_this<Disk> {
 public:
  Disk(std::string directory, int64_t max_memory);
  // Sets the budget's limit, as it is at first.
  void Limit();

  const std::string& directory() const { return directory_; }
  int64_t max_memory() const { return max_memory_; }
  const std::shared_ptr<Budget>& budget() const { return budget_; }
  // ResourceExhausted if `what` needs more `bytes` at once than max_memory, and
  // more than any process can spare.
  void CheckFits(absl::string_view what, double bytes) const;

  void Enlist(const std::shared_ptr<Pager>& pager);
  // Evicts until all is within max_memory, unless the thread has a SharedLock.
  // It must hold no other lock of a table. Does not throw.
  void Settle();

  // The bytes of the caches, of writes that wait, and of instants.
  std::atomic<int64_t> cached = 0;
  // Whether forked children read its files. Each is then left as it is once
  // there has been a fork, at the price of its dead records' space.
  bool serves_children = false;

 private:
  int64_t Excess() const { return budget_->used() + cached - max_memory_; }

  const std::string directory_;
  const int64_t max_memory_;
  const std::shared_ptr<Budget> budget_ = std::make_shared<Budget>();
  std::mutex settling_, listing_;
  std::vector<std::weak_ptr<Pager>> pagers_;
};

}  // namespace carls
