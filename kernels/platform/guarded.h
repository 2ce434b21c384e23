#pragma once

#include <cstdint>
#include <new>

#include "kernels/base/failure.h"
#include "kernels/base/threads.h"

namespace carls {

// Has this thread take denormal numbers for zero, as TensorFlow's threads do.
class ScopedFlushDenormals {
 public:
  ScopedFlushDenormals() { Set(before_ | kFlush); }
  ScopedFlushDenormals(const ScopedFlushDenormals&) = delete;
  ScopedFlushDenormals& operator=(const ScopedFlushDenormals&) = delete;
  ~ScopedFlushDenormals() { Set((Get() & ~kFlush) | (before_ & kFlush)); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 1 << 15 | 1 << 6;  // Results and operands.
  static uint64_t Get() { return __builtin_ia32_stmxcsr(); }
  static void Set(uint64_t control) { __builtin_ia32_ldmxcsr(control); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t Get() {
    uint64_t control;
    asm volatile("mrs %0, fpcr" : "=r"(control));
    return control;
  }
  static void Set(uint64_t control) {
    asm volatile("msr fpcr, %0" : : "r"(control) : "memory");
  }
#else
#error "Only x86-64 and AArch64 are supported."
#endif

  const uint64_t before_ = Get();
};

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
