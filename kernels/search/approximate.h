#pragma once

#include <vector>

#include "kernels/base/threads.h"
#include "kernels/search/outlook.h"

namespace carls {

// What the approximate searches of one call have in common.
struct Probing {
  const Ranking& ranking;
  const Cells& cells;
  Evidence& evidence;
  float recall;
  const Threads& threads;
  const Outlook outlook = {ranking, cells};
};

// Whether the rows that pass lie together, as those of a topic do.
bool FollowsCells(const Ranking& ranking, const Cells& cells,
                  const Filter& filter);

// Searches the most promising of divided cells, for queries that are not zero.
// The `audited` get an exact answer, and so does any of the others for which
// the evidence cannot vouch; those add to it. Returns the sum of the
// shares of their answers that they are estimated to miss.
double ProbeCells(const Probing& probing, std::vector<const Query*> audited,
                  std::vector<const Query*> others, Answer answer);

}  // namespace carls
