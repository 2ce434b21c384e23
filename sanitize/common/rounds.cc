#include "sanitize/common/rounds.h"

#include <atomic>
#include <iostream>

#include "kernels/base/random.h"
#include "kernels/io/guarded.h"
#include "sanitize/common/expect.h"

namespace carls::sanitize {
namespace {

std::atomic<uint64_t> entropy;

}  // namespace

// Replaces std::random_device. The ids that come from it are in the requests
// that are mutated, so a round would not repeat otherwise.
extern "C" unsigned __wrap__ZNSt13random_device9_M_getvalEv(void*) {
  return Random(entropy.fetch_add(1, std::memory_order_relaxed)).Bits();
}

int RunRounds(const std::map<std::string, Task>& tasks, int argc, char** argv) {
  Expect(argc == 6 && tasks.count(argv[1]),
         "the arguments are TASK SEED FIRST_ROUND ROUNDS DIRECTORY");
  const Random random(std::stoull(argv[2]));
  const uint64_t first = std::stoull(argv[3]), count = std::stoull(argv[4]);
  const auto scratch = std::filesystem::path(argv[5]) / "round";
  std::map<std::string, int64_t> tally;
  for (uint64_t number = first; number < first + count; ++number) {
    std::cout << number << std::endl;
    Round round = {number, Dice(random.Fork(number)), scratch, tally};
    entropy = round.dice.Bits();
    Expect(std::filesystem::create_directory(scratch), "the directory is new");
    // In the floating-point mode in which tables are always used.
    ExpectOk(Guarded([&] {
      tasks.at(argv[1])(round);
      return absl::OkStatus();
    }));
    std::filesystem::remove_all(scratch);
  }
  std::cout << count << " rounds";
  for (const auto& [name, times] : tally)
    std::cout << ", " << times << " " << name;
  std::cout << std::endl;
  return 0;
}

}  // namespace carls::sanitize
