#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/base/memory.h"
#include "kernels/index/evidence.h"
#include "kernels/scan/scanner.h"
#include "kernels/search/outlook.h"
#include "kernels/search/route.h"

namespace carls {

// The approximate searches of a block of queries, on up to `parts` threads. The
// queries that want a cell in one round share the reading of it.
class Probes {
 public:
  // Makes the first round, which tells of what kind each query is.
  Probes(const Ranking& ranking, const Cells& cells, const Outlook& outlook,
         Queries queries, float recall, size_t parts, const Threads& threads);

  const Evidence::Kind& kind(size_t query) const { return kinds_[query]; }
  Products products(size_t query) const { return products_[query]; }
  absl::Span<const int32_t> visited(size_t query) const {
    return routes_[query].visited();
  }
  Scanner& scanner() { return scanner_; }

  // A query that does not get a step goes no further.
  void SetStep(size_t query, int step) {
    routes_[query].Proceed(step, kinds_[query].most_on_rim);
  }
  void Finish() {
    while (MakeRound()) {
    }
  }

 private:
  // Returns whether any query went on.
  bool MakeRound();

  const Cells& cells_;
  const Outlook& outlook_;
  const size_t parts_;
  Buffer<float> room_;
  const std::vector<Products> products_;
  Scanner scanner_;
  std::vector<Route> routes_;
  Route::Scratch scratch_;
  std::vector<uint32_t> counts_;  // For each cell. Zeros between rounds.
  std::vector<Evidence::Kind> kinds_;
};

// Calls work(block, parts) for blocks of queries to probe together.
void InBlocks(const Ranking& ranking, const Outlook& outlook, Queries queries,
              const Threads& threads,
              absl::FunctionRef<void(Queries, size_t)> work);

}  // namespace carls
