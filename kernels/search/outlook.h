#ifndef CARLS_KERNELS_SEARCH_OUTLOOK_H_
#define CARLS_KERNELS_SEARCH_OUTLOOK_H_

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "kernels/base/memory.h"
#include "kernels/index/cells.h"
#include "kernels/index/evidence.h"
#include "kernels/search/query.h"

namespace carls {

// What the centres say of each cell's scores. It numbers the cells of all bands
// in a row, and its `products` are a query's with their centres.
class Outlook {
 public:
  Outlook(const Ranking& ranking, const Cells& cells);

  size_t size() const { return size_; }
  const Cell& cell(size_t number) const;

  // `size` products for each query.
  Buffer<float> Products(Queries queries) const;
  Evidence::Kind KindOf(const Query& query, float recall,
                        const float* products) const;
  // Writes the score that each cell may hold, with this caution.
  void Promise(const Query& query, const float* products, float caution,
               float* promises) const;
  // How many of these rows lie in cells that promise less than `threshold`.
  size_t CountBelow(const Query& query, const float* products, float caution,
                    absl::Span<const Scored> rows, float threshold) const;

  // What the exact answer to a query shows.
  Audit AuditOf(const Query& query, const float* products,
                absl::Span<const Scored> answer) const;

 private:
  struct Part {
    const Band* band;
    size_t first;  // The number of its first cell.
    // In float32, at most its largest value.
    float unit;
    // What its cells' deviations are multiplied by.
    float favour;
  };

  const Part& PartWith(const Cell& cell) const;
  // The least caution at which a cell promises `threshold`.
  float CautionFor(const Query& query, const float* products, const Part& part,
                   size_t cell, double threshold) const;

  const Ranking& ranking_;
  const Cells& cells_;
  std::vector<Part> parts_;
  size_t size_ = 0;
};

}  // namespace carls

#endif  // CARLS_KERNELS_SEARCH_OUTLOOK_H_
