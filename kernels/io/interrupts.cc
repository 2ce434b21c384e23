#include "kernels/io/interrupts.h"

#include <semaphore.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <atomic>
#include <cerrno>
#include <thread>

#include "absl/base/no_destructor.h"
#include "absl/container/flat_hash_set.h"
#include "absl/time/clock.h"

namespace carls {
namespace {

// A step that is about to end anyway ends whole.
constexpr absl::Duration kGrace = absl::Milliseconds(250);

std::atomic<const InterruptPolicy*> interrupt_policy = nullptr;
std::atomic<void (*)(int)> interpreters_handler = nullptr;
std::atomic<uint64_t> signal_count = 0;
sem_t signalled;

struct Calls {
  absl::Mutex mutex;
  absl::flat_hash_set<Interruptible*> live ABSL_GUARDED_BY(mutex);
  bool watched ABSL_GUARDED_BY(mutex) = false;
};
absl::NoDestructor<Calls> long_calls;

void OnSigint(int number) {
  const int error = errno;
  ++signal_count;
  sem_post(&signalled);
  errno = error;
  interpreters_handler.load()(number);
}

// For every call, since signal.signal undoes it, as notebooks do for each cell.
void HookSigint() {
  struct sigaction action;
  if (sigaction(SIGINT, nullptr, &action) != 0 ||
      action.sa_handler == OnSigint ||
      !interrupt_policy.load()->is_interpreters(action.sa_handler))
    return;
  interpreters_handler = action.sa_handler;
  action.sa_handler = OnSigint;
  sigaction(SIGINT, &action, nullptr);
}

bool IsMainThread() {
  thread_local const bool is_main = syscall(SYS_gettid) == getpid();
  return is_main;
}

}  // namespace

void SetInterruptPolicy(const InterruptPolicy* policy) {
  sem_init(&signalled, 0, 0);
  interrupt_policy = policy;
}

Interruptible::Interruptible(bool in_graph)
    : in_graph_(in_graph),
      listed_(interrupt_policy != nullptr && (in_graph || IsMainThread())) {
  if (!listed_) return;
  absl::MutexLock lock(long_calls->mutex);
  if (!std::exchange(long_calls->watched, true)) std::thread(Watch).detach();
  HookSigint();
  signals_before_ = signal_count;
  long_calls->live.insert(this);
}

Interruptible::~Interruptible() {
  if (!listed_) return;
  absl::MutexLock lock(long_calls->mutex);
  long_calls->live.erase(this);
}

bool Interruptible::ForWaiting(uint64_t signal, bool in_graph, bool cancel) {
  absl::MutexLock lock(long_calls->mutex);
  bool found = false;
  for (Interruptible* call : long_calls->live) {
    if (call->in_graph_ != in_graph || call->signals_before_ >= signal)
      continue;
    found = true;
    if (cancel) call->cancellation_.Cancel();
  }
  return found;
}

void Interruptible::Watch() {
  while (true) {
    if (sem_wait(&signalled) != 0) continue;
    const uint64_t signal = signal_count;
    absl::SleepFor(kGrace);
    // If the main thread is in a call of its own, the graphs are others'.
    const bool in_graph = !ForWaiting(signal, false, false);
    if (ForWaiting(signal, in_graph, false) &&
        interrupt_policy.load()->awaits_interrupt(in_graph))
      ForWaiting(signal, in_graph, true);
  }
}

}  // namespace carls
