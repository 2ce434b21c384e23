// The driver for ThreadSanitizer. Its server is reached in memory, since gRPC
// is not built for it.
#include "sanitize/common/rounds.h"
#include "sanitize/common/scenarios.h"

int main(int argc, char** argv) {
  using namespace carls::sanitize;
  return RunRounds(
      {{"table", ShareTable}, {"index", ShareIndex}, {"server", ShareServer}},
      argc, argv);
}
