// gRPC's threads and connections do not survive a fork, and a child that used
// them would wait for ever.
#pragma once

#include <unistd.h>
#include <atomic>

#include "kernels/base/failure.h"

namespace carls {

// The process that first used gRPC, or 0.
inline std::atomic<pid_t> grpc_process = 0;

inline bool IsForkedFromGrpc() {
  const pid_t first = grpc_process;
  return first != 0 && first != getpid();
}

// To call before any use of gRPC.
inline void ClaimGrpc() {
  if (IsForkedFromGrpc()) {
    Fail(Code::kFailedPrecondition, "This process is a fork of process ",
         grpc_process.load(),
         ", which had used a server or a remote table, and connections do not "
         "survive a fork. Start it with "
         "multiprocessing.get_context(\"spawn\"), and make its Table there.");
  }
  if (grpc_process == 0) grpc_process = getpid();
}

}  // namespace carls
