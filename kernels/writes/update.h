// Turns the terms of a step into one visit to each row.
#pragma once

#include "kernels/model/assignment.h"
#include "kernels/model/gradient.h"
#include "kernels/model/stats.h"
#include "kernels/rows/rows.h"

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

// The terms of a step, grouped by row.
class Update {
 public:
  // Changes nothing yet. A row's terms are summed in the order given. Without
  // `storage`, the terms' rows may be any numbers below `row_count`, and only
  // Norm may be called. It refers to the terms.
  Update(const RowStorage* storage, size_t dim, size_t row_count,
         absl::Span<const PlacedTerms> terms, const Threads& threads);

  // Its rows, and those that it counts. Each comes once.
  absl::Span<const RowId> rows() const { return rows_; }
  absl::Span<const RowId> counted() const { return counted_; }

  // Of the whole gradient.
  double Norm() const;

  // Bounds on the optimizer's state of the updated rows, or nothing if that or
  // a value would overflow. `gradient_bound` is the sum of the gradients'
  // bounds.
  std::optional<Magnitudes> StateAfter(const simd::Descent& descent,
                                       Magnitudes before,
                                       double gradient_bound) const;

  // Updates and counts the rows, whose storage it was made for. Returns the
  // largest magnitude of the new values, but for their rounding.
  float Apply(const simd::Descent& descent, Rows& rows) const;

  // Fills in the gradients and updates of a selection of rows. Changes no row.
  void Report(const simd::Descent& descent, StepReport& report) const;

 private:
  // Some rows' updates, and how often each row is counted.
  struct Batch {
    absl::Span<const simd::RowUpdate> updates;
    const uint32_t* uses;
  };
  class Batcher;

  size_t batch_count() const { return starts_.size() - 1; }
  // Calls work(number, batch) for each batch, on all threads. Once it has
  // begun, only `work` can throw.
  void ForBatches(absl::FunctionRef<void(size_t, Batch)> work) const;
  Magnitudes TryOnCopies(const simd::Descent& descent) const;

  const RowStorage* const storage_;
  const Threads& threads_;
  const size_t dim_, width_;  // The second is that of the terms' vectors.
  const SortedTerms terms_;
  // Where each batch's terms start, which does not depend on the threads.
  std::vector<size_t> starts_ = {0};
  // The most terms and rows of a batch.
  size_t most_terms_ = 0, most_rows_ = 0;
  Buffer<RowId> lists_;
  absl::Span<const RowId> rows_, counted_;
};

}  // namespace carls
