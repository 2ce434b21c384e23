#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "kernels/base/memory.h"
#include "kernels/index/cells.h"
#include "kernels/index/evidence.h"
#include "kernels/scan/query.h"

namespace carls {

// A query's products with the centres of the first cells.
struct Products {
  const Query& query;
  float* values;  // It has room for all cells.
  size_t count;
};

// What the centres say of each cell's scores. It numbers the cells of all bands
// in a row, the longest rows first.
class Outlook {
 public:
  Outlook(const Ranking& ranking, const Cells& cells);

  size_t size() const { return size_; }
  const Cell& cell(size_t number) const;

  // Each query's products with the cells that most queries need. They point
  // into `room`.
  std::vector<Products> Multiply(Queries queries, Buffer<float>& room) const;
  // Adds those with all other cells whose rows are long enough for `threshold`.
  void Extend(Products& products, double threshold) const;

  // From the products of Multiply, and the threshold after a first round.
  Evidence::Kind KindOf(Products products, float recall, float threshold) const;
  // Writes the score that each of those cells may hold, with this caution.
  void Promise(Products products, float caution, float* promises) const;
  // How many of these rows lie in cells that promise less than `threshold`.
  size_t CountBelow(Products products, float caution,
                    absl::Span<const Scored> rows, float threshold) const;

  // What the exact answer to a query shows. A row that the coarse codes would
  // not notice is found by no step. All steps visit the `first_cells`.
  Audit AuditOf(Products products, absl::Span<const int32_t> first_cells,
                absl::Span<const Scored> answer,
                absl::FunctionRef<bool(RowId)> is_noticed) const;

 private:
  struct Part {
    const Band* band;
    size_t first;  // The number of its first cell.
    // In float32, at most its largest value.
    float unit;
    // What its cells' deviations are multiplied by.
    float favour;
  };

  bool IsSkewed(const Filter& filter, const Cell& nearest) const;
  const Part& PartWith(const Cell& cell) const;
  // The least caution at which a cell promises `threshold`.
  float CautionFor(Products products, const Part& part, size_t cell,
                   double threshold) const;

  const Ranking& ranking_;
  const Cells& cells_;
  std::vector<Part> parts_;
  size_t size_ = 0;
  // The cells that most queries need.
  size_t leading_ = 0;
  // About the norm of the longest rows but a few.
  double long_norm_ = 0;
};

}  // namespace carls
