// Lets Ctrl-C end a long call. Python only notes the signal, and acts on it
// once its main thread is back from TensorFlow, so the call has to end first.
#pragma once

#include <cstdint>

#include "kernels/base/cancellation.h"

namespace carls {

// What only the interpreter can tell.
struct InterruptPolicy {
  // Whether a handler of SIGINT is the interpreter's. No other is touched.
  bool (*is_interpreters)(void (*handler)(int));
  // Whether the main thread will raise KeyboardInterrupt, and waits for a call.
  // It is known to wait, unless the call is `in_graph`.
  bool (*awaits_interrupt)(bool in_graph);
};

// Without a policy, nothing is interrupted.
void SetInterruptPolicy(const InterruptPolicy* policy);

// While it lives, SIGINT cancels the call that the main thread waits for.
class Interruptible {
 public:
  explicit Interruptible(bool in_graph = false);
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;
  ~Interruptible();

  Cancellation& cancellation() { return cancellation_; }

 private:
  static void Watch();
  // Of the calls that began before the signal with this number.
  static bool ForWaiting(uint64_t signal, bool in_graph, bool cancel);

  Cancellation cancellation_;
  const bool in_graph_;
  const bool listed_;
  uint64_t signals_before_ = 0;
};

}  // namespace carls
