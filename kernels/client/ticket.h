#pragma once

#include <cstdint>

namespace carls {

// Names one call of a forward pass, so that the end of a backward pass can find
// the gradient of that call. carls_ops/_training/tickets.py makes them.
struct Ticket {
  // Whether a tape records the call.
  bool recorded() const { return bits & 1; }
  // Whether the table was frozen for it.
  bool frozen() const { return bits & 2; }
  // 0 in a loaded SavedModel that a tape outside it differentiates.
  int64_t id() const { return bits >> 2; }
  // The caller's number, or 0. Ops run on threads of TensorFlow's choosing.
  int64_t thread() const { return bits >> 40; }

  int64_t bits = 0;
};

}  // namespace carls
