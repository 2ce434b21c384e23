#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "sanitize/common/dice.h"

namespace carls::sanitize {

// A part of a run that depends on the seed and on its number alone.
struct Round {
  uint64_t number;
  Dice dice;
  // An empty directory.
  std::filesystem::path scratch;
  // What the run has done, by name.
  std::map<std::string, int64_t>& tally;
};

using Task = void (*)(Round&);

// A driver's main function. Its arguments are the task's name, the seed, the
// first round, the number of rounds, and a directory.
int RunRounds(const std::map<std::string, Task>& tasks, int argc, char** argv);

}  // namespace carls::sanitize
