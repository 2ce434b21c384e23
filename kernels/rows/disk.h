#pragma once

#include <mutex>

#include "kernels/rows/budget.h"

namespace carls {

class Pager;

// A directory for the rows of some tables, and the memory that they share. What
// cannot leave memory is claimed from the budget, and caches take the rest.
// Safe to call from many threads.
class Disk : public std::enable_shared_from_this<Disk> {
 public:
  Disk(std::string directory, int64_t max_memory);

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

 private:
  int64_t Excess() const { return budget_->used() + cached - max_memory_; }

  const std::string directory_;
  const int64_t max_memory_;
  const std::shared_ptr<Budget> budget_ = std::make_shared<Budget>();
  std::mutex settling_, listing_;
  std::vector<std::weak_ptr<Pager>> pagers_;
};

}  // namespace carls
