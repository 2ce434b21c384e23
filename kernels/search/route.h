#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "kernels/base/memory.h"
#include "kernels/scan/query.h"
#include "kernels/scan/shortlist.h"
#include "kernels/search/outlook.h"

namespace carls {

// Chooses the cells that one query visits, a round at a time. They come by
// falling promise, until the rest promise less than the query has found. See
// index/tally.h.
class Route {
 public:
  // Room for one number and one promise of each cell. Routes on one thread may
  // share it.
  struct Scratch {
    explicit Scratch(size_t cells) : numbers(cells), promises(cells) {}
    Buffer<int32_t> numbers;
    Buffer<float> promises;
  };

  // What `products` points to must outlive it.
  Route(const Ranking& ranking, const Outlook& outlook, Products products);

  Products products() const { return products_; }
  absl::Span<const int32_t> visited() const { return visited_; }

  // It ends after its first round, unless this gives it a step to go on at.
  void Proceed(int step, float most_on_rim);

  // The next round's cells, once `shortlist` has met those before. There are
  // none at the end, and if it has proceeded, the shortlist is then settled.
  absl::Span<const int32_t> Next(Shortlist& shortlist, Scratch& scratch);

 private:
  // Finds the cells that are not visited and promise at least `threshold`.
  void Gather(float threshold, Scratch& scratch);
  // Visits the best of those that are left.
  absl::Span<const int32_t> Take();
  bool IsMuchOnRim(const Shortlist& shortlist) const;

  const Outlook& outlook_;
  Products products_;
  float most_on_rim_ = 1;
  int step_;
  size_t round_cells_;
  bool gathered_ = false, ended_ = false;
  std::vector<int32_t> visited_;
  // The cells that it may yet visit, and those taken last, which promise at
  // least `taken_`.
  std::vector<int32_t> numbers_;
  std::vector<float> promises_;
  simd::Candidates left_ = {};
  float taken_ = 0;
};

}  // namespace carls
