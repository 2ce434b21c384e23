// Exact searches, for queries that are not zero.
#pragma once

#include "absl/types/span.h"
#include "kernels/base/threads.h"
#include "kernels/index/cells.h"
#include "kernels/scan/query.h"

namespace carls {

// Over all rows of `cells`. Returns the work done, as Scanner counts it.
double ScanCells(const Ranking& ranking, const Cells& cells, Queries queries,
                 Answer answer, const Threads& threads);

// Over these distinct rows.
void ScanList(const Ranking& ranking, absl::Span<const RowId> rows,
              Queries queries, Answer answer, const Threads& threads);

// Whether ScanList is faster than ScanCells for so many queries with this
// filter.
bool IsBetterListed(const Ranking& ranking, const Filter& filter,
                    size_t queries, bool approximate);

}  // namespace carls
