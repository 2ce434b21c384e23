#pragma once

#include "kernels/base/threads.h"
#include "kernels/index/cells.h"
#include "kernels/index/evidence.h"
#include "kernels/search/query.h"

namespace carls {

// Searches the most promising of divided cells, for queries that are not zero.
// A query for which `evidence` cannot vouch gets an exact answer, and so does
// one now and then; those add to the evidence. Returns the sum of the queries'
// estimated recalls.
double ProbeCells(const Ranking& ranking, const Cells& cells,
                  Evidence& evidence, float recall, Queries queries,
                  Answer answer, const Threads& threads);

}  // namespace carls
