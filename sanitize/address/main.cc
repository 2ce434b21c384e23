// The driver for AddressSanitizer and UndefinedBehaviorSanitizer.
#include "kernels/service/transport.h"
#include "sanitize/address/fuzzers.h"
#include "sanitize/common/memory_transport.h"
#include "sanitize/common/scenarios.h"

extern "C" const carls::Transport kCarlsTransport;

int main(int argc, char** argv) {
  using namespace carls::sanitize;
  const Task share_over_grpc = [](Round& round) {
    transport_in_use = &kCarlsTransport;
    ShareServer(round);
  };
  return RunRounds({{"table", ShareTable},
                    {"index", ShareIndex},
                    {"server", share_over_grpc},
                    {"table-files", FuzzTableFiles},
                    {"shards", FuzzShards},
                    {"requests", FuzzRequests},
                    {"replies", FuzzReplies}},
                   argc, argv);
}
