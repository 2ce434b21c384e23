#ifndef CARLS_KERNELS_SEARCH_FOLLOW_H_
#define CARLS_KERNELS_SEARCH_FOLLOW_H_

#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/search/outlook.h"
#include "kernels/search/route.h"
#include "kernels/search/scanner.h"

namespace carls {

// Follows the route of each of the scanner's queries, on up to `parts` threads.
// The queries that want a cell in one round share the reading of it.
void Follow(const Cells& cells, const Outlook& outlook,
            std::vector<Route>& routes, Scanner& scanner, size_t parts);

// Calls work(block, parts) for blocks of queries to follow together.
void InBlocks(const Ranking& ranking, const Outlook& outlook, Queries queries,
              const Threads& threads,
              absl::FunctionRef<void(Queries, size_t)> work);

}  // namespace carls

#endif  // CARLS_KERNELS_SEARCH_FOLLOW_H_
