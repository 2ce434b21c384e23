#include "sanitize/common/rounds.h"

#include <atomic>
#include <iostream>

#include "absl/strings/str_join.h"
#include "kernels/base/random.h"
#include "kernels/platform/guarded.h"
#include "sanitize/common/expect.h"

namespace carls::sanitize {
namespace {

std::atomic<uint64_t> entropy;

}  // namespace

// Replaces std::random_device. The ids that come from it are in the files and
// requests that are fuzzed, so a round would not repeat otherwise.
extern "C" unsigned __wrap__ZNSt13random_device9_M_getvalEv(void*) {
  return Random(entropy.fetch_add(1, std::memory_order_relaxed)).Bits();
}

void Print(const Tally& tally) {
  std::cout << absl::StrJoin(tally, ", ", absl::PairFormatter(": "))
            << std::endl;
}

void RunRound(absl::FunctionRef<void(Round&)> task, uint64_t seed,
              uint64_t number, const std::filesystem::path& directory,
              Tally& tally) {
  Round round = {number, Dice(Random(seed).Fork(number)), directory / "round",
                 tally};
  entropy = round.dice.Bits();
  Expect(std::filesystem::create_directory(round.scratch),
         "the directory is new");
  // In the floating-point mode in which tables are always used.
  ExpectOk(Guarded([&] { task(round); }));
  std::filesystem::remove_all(round.scratch);
}

int RunRounds(const std::map<std::string, Task>& tasks, int argc, char** argv) {
  Expect(argc == 6 && tasks.count(argv[1]),
         "the arguments are TASK SEED FIRST_ROUND ROUNDS DIRECTORY");
  const uint64_t first = std::stoull(argv[3]), count = std::stoull(argv[4]);
  Tally tally;
  for (uint64_t number = first; number < first + count; ++number) {
    std::cout << number << std::endl;
    RunRound(tasks.at(argv[1]), std::stoull(argv[2]), number, argv[5], tally);
    ++tally["rounds"];
  }
  Print(tally);
  return 0;
}

}  // namespace carls::sanitize
