#pragma once

#include <new>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/base/threads.h"
#include "kernels/platform/denormals.h"

namespace carls {

// Runs a table's work as on TensorFlow's own threads, whichever thread this is,
// and turns a failed allocation or a cancellation into a status.
inline absl::Status Guarded(absl::FunctionRef<absl::Status()> body) {
  const ScopedFlushDenormals flush_denormals;
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError(
        "A table's operation ran out of memory.");
  } catch (Cancelled) {
    return absl::CancelledError("The call was cancelled.");
  }
}

}  // namespace carls
