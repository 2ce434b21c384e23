#pragma once

#include <new>

#include "kernels/base/failure.h"
#include "kernels/base/threads.h"
#include "kernels/platform/denormals.h"

namespace carls {

// Runs a table's work as on TensorFlow's own threads, whichever thread this is,
// and turns a Failure, a failed allocation or a cancellation into a status.
// This is the border to a thread's start, to gRPC and to a framework.
inline absl::Status Guarded(absl::FunctionRef<void()> body) {
  const ScopedFlushDenormals flush_denormals;
  try {
    return StatusOf(body);
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError(
        "A table's operation ran out of memory.");
  } catch (Cancelled) {
    return absl::CancelledError("The call was cancelled.");
  }
}

}  // namespace carls
