#ifndef CARLS_KERNELS_TABLE_BUDGET_H_
#define CARLS_KERNELS_TABLE_BUDGET_H_

#include <cstdint>
#include <limits>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

namespace carls {

// A limit on the bytes that several tables hold together.
class Budget {
 public:
  // One table's part. Not synchronised.
  class Share {
   public:
    // Without a budget, there is no limit.
    explicit Share(std::shared_ptr<Budget> budget)
        : budget_(std::move(budget)) {}
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;
    ~Share() { Resize(0).IgnoreError(); }

    // ResourceExhausted if that is growth, and past the limit.
    absl::Status Resize(int64_t bytes);

   private:
    const std::shared_ptr<Budget> budget_;
    int64_t bytes_ = 0;
  };

  // It may be below what is held already.
  void SetLimit(int64_t bytes);

 private:
  absl::Mutex mutex_;
  int64_t limit_ ABSL_GUARDED_BY(mutex_) = std::numeric_limits<int64_t>::max();
  int64_t used_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_BUDGET_H_
