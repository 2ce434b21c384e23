#pragma once

#include "kernels/model/gradient.h"

namespace carls {

// Terms of one gradient, and the row of each. Those with kNoRow are dropped.
struct PlacedTerms {
  const float* vectors;
  absl::Span<const Term> terms;
  Buffer<RowId> rows;
  // Whether each term counts its row. Such terms come before all others.
  bool counted = false;
};

// The terms of a step by their rows, and each row's in the order given. Rows
// that are visited in their order share pages and cache lines, which makes that
// much quicker. It refers to the terms.
class SortedTerms {
 public:
  struct Entry {
    RowId row;
    uint32_t number;
  };
  // Where the terms with some consecutive numbers are.
  struct Source {
    const float* vectors;
    const Term* terms;
    const RowId* rows;
    size_t size;
  };

  // All rows are below `row_count`.
  SortedTerms(absl::Span<const PlacedTerms> parts, size_t row_count,
              const Threads& threads);

  absl::Span<const Entry> entries() const { return sorted_; }
  const float* VectorsOf(Entry entry) const {
    return sources_[entry.number / kSourceTerms].vectors;
  }
  const Term& TermOf(Entry entry) const {
    return sources_[entry.number / kSourceTerms]
        .terms[entry.number % kSourceTerms];
  }
  // The terms with lower numbers count their rows.
  uint32_t counted_end() const { return counted_end_; }

 private:
  static constexpr uint32_t kSourceTerms = 1024;

  std::vector<Source> sources_;
  uint32_t counted_end_ = 0;
  Buffer<Entry> room_;
  absl::Span<const Entry> sorted_;
};

}  // namespace carls
