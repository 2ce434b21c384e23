// The driver for AddressSanitizer and UndefinedBehaviorSanitizer.
#include "kernels/service/transport.h"
#include "sanitize/address/fuzzers.h"
#include "sanitize/common/scenarios.h"

extern "C" const carls::Transport kCarlsTransport;

int main(int argc, char** argv) {
  using namespace carls::sanitize;
  const Task share_over_grpc = [](Round& round) {
    carls::substitute_transport = &kCarlsTransport;
    ShareServer(round);
  };
  const std::map<std::string, Target> targets = {
      {"saves", kSaves},
      {"changes", kChanges},
      {"data-directories", kDataDirectories},
      {"requests", kRequests},
      {"replies", kReplies},
      {"offers", kOffers},
      {"gradients", kGradients},
      {"sharded-saves", kShardedSaves}};
  if (argc > 1 && targets.count(argv[1]))
    return Fuzz(targets.at(argv[1]), argc, argv);
  return RunRounds({{"table", ShareTable},
                    {"index", ShareIndex},
                    {"server", share_over_grpc},
                    {"shards", JoinShards}},
                   argc, argv);
}
