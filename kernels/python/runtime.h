// Stands in for TensorFlow's runtime, for the calls that are not ops.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/base/cancellation.h"
#include "kernels/base/threads.h"

namespace carls {

enum class Work {
  kBrief,
  kLong,    // Ctrl-C ends it.
  kRemote,  // The same, and a fork does not wait for it.
};

// Runs `body` without the GIL, lends it a pool of threads, and raises its
// error. A fork waits for it, so that the child finds no lock taken.
// `cancellation` takes the place of Ctrl-C.
void RunOrRaise(Work work, absl::FunctionRef<absl::Status(const Threads&)> body,
                Cancellation* cancellation = nullptr);

// Whether the calls of this thread leave half of the pool to others.
inline thread_local bool spares_threads = false;

// Loading TensorFlow's libraries maps in hundreds of megabytes of code that
// only its own runtime would use. Pages that are needed after all come back.
void ReleaseLibraryPages();

}  // namespace carls
