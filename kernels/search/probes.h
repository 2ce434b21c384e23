#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/index/evidence.h"
#include "kernels/scan/scanner.h"
#include "kernels/search/outlook.h"
#include "kernels/search/route.h"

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

// Those of a block of queries, on up to `parts` threads. The queries that want
// a cell in one round share the reading of it.
class Probes {
 public:
  // Makes the first round, which tells of what kind each query is.
  Probes(const Probing& probing, Queries queries, size_t parts);

  Queries queries() const { return scanner_.queries(); }
  const Evidence::Kind& kind(size_t query) const { return kinds_[query]; }
  const Route& route(size_t query) const { return routes_[query]; }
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

  const Probing& probing_;
  const size_t parts_;
  Buffer<float> products_;
  Scanner scanner_;
  std::vector<Route> routes_;
  std::vector<Evidence::Kind> kinds_;
  Route::Scratch scratch_;
  std::vector<uint32_t> counts_;  // For each cell. Zeros between rounds.
};

// Calls `work` for blocks of the queries, after their first round.
void InBlocks(const Probing& probing, Queries queries,
              absl::FunctionRef<void(Probes&)> work);

}  // namespace carls
