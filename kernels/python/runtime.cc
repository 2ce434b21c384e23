// Stands in for TensorFlow's runtime, for the calls that are not ops.

#include <link.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "absl/strings/match.h"
#include "absl/synchronization/mutex.h"
#include "kernels/io/interrupts.h"
#include "kernels/platform/guarded.h"
#include "kernels/platform/thread_pool.h"
#include "kernels/python/bridge.h"

namespace carls {
namespace {

// A forked child has none of its parent's threads, and makes another.
struct Runtime {
  absl::Mutex fork_gate;
  ThreadPool pool;
};

// Made under the GIL.
std::atomic<Runtime*> runtime = nullptr;
thread_local Runtime* gated = nullptr;

Runtime& TheRuntime() {
  [[maybe_unused]] static const int registered = pthread_atfork(
      [] {
        if ((gated = runtime)) gated->fork_gate.lock();
      },
      [] {
        if (gated) gated->fork_gate.unlock();
      },
      [] { runtime = nullptr; });
  if (runtime == nullptr) runtime = new Runtime;
  return *runtime;
}

int ReleaseIfTensorFlows(dl_phdr_info* library, size_t, void*) {
  if (!absl::StrContains(library->dlpi_name, "/libtensorflow_")) return 0;
  const size_t page = sysconf(_SC_PAGESIZE);
  for (const auto& segment :
       absl::MakeSpan(library->dlpi_phdr, library->dlpi_phnum)) {
    if (segment.p_type != PT_LOAD || segment.p_flags & PF_W) continue;
    const size_t start = library->dlpi_addr + segment.p_vaddr;
    const size_t begin = RoundUp(start, page),
                 end = (start + segment.p_filesz) / page * page;
    if (begin < end)
      madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);
  }
  return 0;
}

}  // namespace

void RunOrRaise(Work work, absl::FunctionRef<void(const Threads&)> body,
                Cancellation* cancellation) {
  Runtime& own = TheRuntime();
  Raise(WithoutGil([&] {
    std::optional<absl::ReaderMutexLock> gate;
    if (work != Work::kRemote) gate.emplace(own.fork_gate);
    std::optional<Interruptible> interruptible;
    if (work != Work::kBrief && cancellation == nullptr)
      cancellation = &interruptible.emplace().cancellation();
    const Threads threads = own.pool.threads().With(cancellation);
    return Guarded([&] { body(spares_threads ? threads.Half() : threads); });
  }));
}

void ReleaseLibraryPages() { dl_iterate_phdr(ReleaseIfTensorFlows, nullptr); }

}  // namespace carls
