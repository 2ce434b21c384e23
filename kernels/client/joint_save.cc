#include "kernels/client/joint_save.h"

#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/const_init.h"
#include "absl/synchronization/blocking_counter.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"

namespace carls {
namespace {

// Two joint saves could each hold a table that the other waits for.
ABSL_CONST_INIT absl::Mutex one_at_a_time(absl::kConstInit);

}  // namespace

absl::Status SaveJointly(absl::Span<Table* const> tables,
                         absl::FunctionRef<absl::Status(size_t, SaveOne)> run,
                         const Threads& threads) {
  // No table's writers should wait while another takes its step, or opens a
  // file.
  for (Table* table : tables) CARLS_RETURN_IF_ERROR(table->Flush(threads));
  const int count = tables.size();
  absl::BlockingCounter unready(count), unlocked(count);
  absl::Notification lock_now, all_locked;
  std::vector<absl::Status> results(count);
  const auto save = [&](size_t i) {
    bool is_ready = false, is_locked = false;
    results[i] = run(i, [&](calls::Succession succession, ByteSink sink) {
      is_ready = true;
      unready.DecrementCount();
      lock_now.WaitForNotification();
      const auto at_instant = [&] {
        is_locked = true;
        unlocked.DecrementCount();
        all_locked.WaitForNotification();
      };
      return tables[i]->Save(calls::Save{{}, sink, succession, at_instant},
                             threads);
    });
    if (!is_ready) unready.DecrementCount();
    if (!is_locked) unlocked.DecrementCount();
  };
  std::vector<std::thread> savers;
  savers.reserve(count);
  for (int i = 0; i < count; ++i) {
    try {
      savers.emplace_back(save, i);
    } catch (const std::system_error& error) {
      results[i] = absl::ResourceExhaustedError(error.what());
      unready.DecrementCount();
      unlocked.DecrementCount();
    }
  }
  unready.Wait();
  {
    absl::MutexLock lock(one_at_a_time);
    lock_now.Notify();
    unlocked.Wait();
    all_locked.Notify();
  }
  for (std::thread& saver : savers) saver.join();
  for (const absl::Status& result : results) CARLS_RETURN_IF_ERROR(result);
  return absl::OkStatus();
}

}  // namespace carls
