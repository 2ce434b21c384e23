#pragma once

#include "kernels/base/threads.h"
#include "kernels/index/cells.h"
#include "kernels/index/evidence.h"
#include "kernels/scan/query.h"

namespace carls {

// Whether the rows that pass lie together, as those of a topic do.
bool FollowsCells(const Ranking& ranking, const Cells& cells,
                  const Filter& filter);

// Searches the most promising of divided cells, for queries that are not zero.
// The `audited` get an exact answer, and so does any of the others for which
// `evidence` cannot vouch; those add to the evidence. Returns the sum of the
// shares of their answers that they are estimated to miss.
double ProbeCells(const Ranking& ranking, const Cells& cells,
                  Evidence& evidence, float recall, Queries audited,
                  Queries others, Answer answer, const Threads& threads);

}  // namespace carls
