#include "kernels/base/background_job.h"

#include <pthread.h>
#include <atomic>
#include <mutex>
#include <shared_mutex>

#include "kernels/base/cancellation.h"

namespace carls {
namespace {

// A child would inherit the locks of work that is under way.
ABSL_CONST_INIT absl::Mutex fork_gate(absl::kConstInit);
// One more in each child, in which its parent's waiting work never runs.
std::atomic<int> generation = 1;

void CloseGate() ABSL_NO_THREAD_SAFETY_ANALYSIS { fork_gate.lock(); }
void OpenGate() ABSL_NO_THREAD_SAFETY_ANALYSIS { fork_gate.unlock(); }

// Not on first use, which may come while a fork waits for the caller.
[[maybe_unused]] const int gate_registered =
    pthread_atfork(CloseGate, OpenGate, [] {
      ++generation;
      OpenGate();
    });

}  // namespace

struct BackgroundJob::Shared {
  void Run(const std::function<void(const Threads&)>& work) try {
    const std::shared_lock gate(fork_gate, std::try_to_lock);
    if (!gate) return;
    const std::lock_guard lock(running);
    if (!cancellation.IsCancelled()) work(Threads().With(&cancellation));
  } catch (...) {
    // Nobody waits to hear of it.
  }

  std::mutex running;
  Cancellation cancellation;
  std::atomic<int> busy_in_generation = 0;
};

BackgroundJob::BackgroundJob() : shared_(std::make_shared<Shared>()) {}

BackgroundJob::~BackgroundJob() {
  shared_->cancellation.Cancel();
  const std::lock_guard lock(shared_->running);
}

bool BackgroundJob::IsBusy() const {
  return shared_->busy_in_generation == generation;
}

void BackgroundJob::Start(const Threads& pool,
                          std::function<void(const Threads&)> work) {
  if (shared_->busy_in_generation.exchange(generation) == generation) return;
  try {
    pool.Start([shared = shared_, work = std::move(work)] {
      shared->Run(work);
      shared->busy_in_generation = 0;
    });
  } catch (const std::bad_alloc&) {
    shared_->busy_in_generation = 0;
  }
}

}  // namespace carls
