#include "kernels/base/threads.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <exception>
#include <memory>
#include <thread>
#include <vector>

#include "absl/synchronization/notification.h"
#include "kernels/base/cancellation.h"
#include "kernels/base/failure.h"

namespace carls {
namespace {

// Shared with helpers that may only start after the loop has ended. They then
// find no piece left, and never touch `body`.
class Loop {
 public:
  Loop(size_t total, size_t grain, absl::FunctionRef<void(size_t, size_t)> body)
      : total_(total),
        grain_(grain),
        body_(body),
        left_(CeilDiv(total, grain)) {
    std::fegetenv(&float_mode_);
  }

  void Work() {
    for (size_t begin; (begin = next_.fetch_add(grain_)) < total_;) {
      try {
        if (!failed_) body_(begin, std::min(total_, begin + grain_));
      } catch (...) {
        if (!failed_.exchange(true)) failure_ = std::current_exception();
      }
      if (--left_ == 0) done_.Notify();
    }
  }

  void Help() {
    const ScopedFloatMode mode(&float_mode_);
    Work();
  }

  void Finish() {
    // The last piece is short, and waking from sleep takes about as long.
    for (int i = 0; i < 256 && left_ > 0; ++i) std::this_thread::yield();
    done_.WaitForNotification();
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  const size_t total_;
  const size_t grain_;
  const absl::FunctionRef<void(size_t, size_t)> body_;
  std::fenv_t float_mode_;
  std::atomic<size_t> next_ = 0;
  std::atomic<size_t> left_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  absl::Notification done_;
};

}  // namespace

bool Threads::IsCancelled() const {
  return cancellation_ != nullptr && cancellation_->IsCancelled();
}

void Threads::ThrowIfCancelled() const {
  if (IsCancelled()) throw Cancelled();
}

void Threads::For(size_t total, size_t grain,
                  absl::FunctionRef<void(size_t, size_t)> body) const {
  const size_t workers = std::min(count_, CeilDiv(total, grain));
  if (workers <= 1) {
    for (size_t begin = 0; begin < total; begin += grain) {
      body(begin, std::min(total, begin + grain));
    }
    return;
  }
  const auto loop = std::make_shared<Loop>(total, grain, body);
  try {
    for (size_t i = 1; i < workers; ++i) schedule_([loop] { loop->Help(); });
  } catch (const std::bad_alloc&) {
    // Some helpers may be at work already, and are enough.
  }
  loop->Work();
  loop->Finish();
}

absl::Status Threads::TryEach(size_t total, size_t grain,
                              absl::FunctionRef<void(size_t)> work) const {
  std::vector<absl::Status> results(total);
  For(total, grain, [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i)
      results[i] = StatusOf([&] { work(i); });
  });
  absl::Status first;
  for (const absl::Status& result : results) first.Update(result);
  return first;
}

}  // namespace carls
