#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "absl/functional/function_ref.h"
#include "sanitize/common/dice.h"

namespace carls::sanitize {

// What a run has done, by name.
using Tally = std::map<std::string, int64_t>;
void Print(const Tally& tally);

// A part of a run that depends on the seed and on its number alone.
struct Round {
  uint64_t number;
  Dice dice;
  // An empty directory.
  std::filesystem::path scratch;
  Tally& tally;
};

using Task = void (*)(Round&);

void RunRound(absl::FunctionRef<void(Round&)> task, uint64_t seed,
              uint64_t number, const std::filesystem::path& directory,
              Tally& tally);

// A driver's main function. Its arguments are the task's name, the seed, the
// first round, the number of rounds, and a directory.
int RunRounds(const std::map<std::string, Task>& tasks, int argc, char** argv);

}  // namespace carls::sanitize
