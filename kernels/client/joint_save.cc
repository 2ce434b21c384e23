#include "kernels/client/joint_save.h"

#include <pthread.h>
#include <atomic>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#include "absl/base/const_init.h"
#include "absl/synchronization/blocking_counter.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "kernels/platform/guarded.h"

namespace carls {
namespace {

// Two joint calls could each hold a table that the other waits for.
ABSL_CONST_INIT absl::Mutex one_at_a_time(absl::kConstInit);
// A forked child has no thread that would let go of it.
[[maybe_unused]] const int renewed_in_children =
    pthread_atfork(nullptr, nullptr,
                   [] { new (&one_at_a_time) absl::Mutex(absl::kConstInit); });

// A table's thread calls `ready` before it locks its table, and `locked` after.
// Each waits for all other threads. The second tells whether none has failed.
using Part = absl::FunctionRef<void(size_t, absl::FunctionRef<void()> ready,
                                    absl::FunctionRef<bool()> locked)>;

// `turn` is of one_at_a_time. It is taken here unless the caller has.
void AtOneInstant(int count, std::unique_lock<absl::Mutex> turn, Part part) {
  absl::BlockingCounter unready(count), unlocked(count);
  absl::Notification lock_now, all_locked;
  std::atomic<bool> has_failed = false;
  std::vector<absl::Status> results(count);
  const auto run = [&](size_t i) {
    bool is_ready = false, is_locked = false;
    const auto ready = [&] {
      is_ready = true;
      unready.DecrementCount();
      lock_now.WaitForNotification();
    };
    const auto locked = [&] {
      is_locked = true;
      unlocked.DecrementCount();
      all_locked.WaitForNotification();
      return !has_failed;
    };
    results[i] = Guarded([&] { part(i, ready, locked); });
    if (!is_locked) has_failed = true;
    if (!is_ready) unready.DecrementCount();
    if (!is_locked) unlocked.DecrementCount();
  };
  std::vector<std::thread> runners;
  runners.reserve(count);
  for (int i = 0; i < count; ++i) {
    try {
      runners.emplace_back(run, i);
    } catch (const std::system_error& error) {
      results[i] = absl::ResourceExhaustedError(error.what());
      has_failed = true;
      unready.DecrementCount();
      unlocked.DecrementCount();
    }
  }
  unready.Wait();
  if (!turn) turn.lock();
  lock_now.Notify();
  unlocked.Wait();
  all_locked.Notify();
  turn.unlock();
  for (std::thread& runner : runners) runner.join();
  absl::Status failure;
  for (const absl::Status& result : results) {
    if (failure.ok() || (absl::IsAborted(failure) && !result.ok()))
      failure = result;
  }
  Raise(failure);
}

}  // namespace

void SaveJointly(absl::Span<Client* const> tables,
                 absl::FunctionRef<void(size_t, SaveOne)> run,
                 const Threads& threads) {
  // No table's writers should wait while another takes its step, or opens a
  // file.
  for (Client* table : tables) table->Flush(threads);
  const auto save = [&](size_t i, auto ready, auto locked) {
    run(i, [&](calls::Succession succession, ByteSink sink) {
      ready();
      tables[i]->Save(calls::Save{{}, sink, succession, [&] { locked(); }},
                      threads);
    });
  };
  AtOneInstant(tables.size(), {one_at_a_time, std::defer_lock}, save);
}

void RestoreJointly(absl::Span<Client* const> tables,
                    absl::FunctionRef<void(size_t, RestoreOne)> run,
                    const Threads& threads) {
  const auto restore = [&](size_t i, auto ready, auto locked) {
    run(i, [&](calls::Restore call) {
      call.when_read = ready;
      call.at_instant = [&] {
        if (!locked()) Fail(Code::kAborted, "Another table has failed.");
      };
      tables[i]->Restore(call, threads);
    });
  };
  // From the start, since a table without auto_apply is held while it reads.
  AtOneInstant(tables.size(), std::unique_lock(one_at_a_time), restore);
}

}  // namespace carls
