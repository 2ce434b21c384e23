#pragma once

#include <cstddef>

#include "kernels/model/options.h"
#include "sanitize/common/rounds.h"

namespace carls::sanitize {

// A table, and the most that one call asks of it.
struct Workload {
  TableOptions options;
  size_t vocabulary;
  size_t keys;
  size_t examples;
  size_t queries;
  size_t samples;
};

enum class Size {
  kTiny,   // Most of a file or a request is then structure.
  kSmall,  // Past a tile of each kernel.
  // These two are past the grain of the parallel loops.
  kLong,
  kWide,
  kIndexed,  // Past the fewest rows that get an index.
};

// Switches to the round's instruction set too. Four rounds in a row have each
// optimizer, and the next four the next instruction set.
Workload ChooseWorkload(Round& round, Size size);

}  // namespace carls::sanitize
