// Turns the terms of a step into one visit to each row.
#pragma once

#include "kernels/model/assignment.h"
#include "kernels/model/gradient.h"
#include "kernels/model/step_report.h"
#include "kernels/rows/rows.h"
#include "kernels/writes/sorted_terms.h"

namespace carls {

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
