// Keeps cells in step with their rows, at a cost that follows the change.
#pragma once

#include "absl/types/span.h"
#include "kernels/base/random.h"
#include "kernels/base/threads.h"
#include "kernels/index/cells.h"

namespace carls {

// Codes changed rows again, and moves those that have left their band or their
// cell. Returns how many rows' worth of change that was.
double FollowChanges(Cells& cells, absl::Span<const RowId> changed,
                     Random& random, const Threads& threads);

// Splits the cells that are too large, dissolves those that are too small, and
// moves the centres of those that have changed much. Of undivided bands, this
// makes an index. If it is cancelled, it leaves some cells large and returns
// false.
bool TendCells(Cells& cells, const Threads& threads);
// Splits just the cells that are far too large. Done as rows are inserted, it
// keeps the rows of each split few enough for a cache.
void SplitHugeCells(Cells& cells, const Threads& threads);

}  // namespace carls
