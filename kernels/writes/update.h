// Turns the terms of a step into one visit to each row.
#pragma once

#include "kernels/model/assignment.h"
#include "kernels/model/gradient.h"
#include "kernels/model/step_report.h"
#include "kernels/rows/row_storage.h"
#include "kernels/simd/optimizers.h"

namespace carls {

// Terms of one gradient, and the row of each. Those with kNoRow are dropped.
struct PlacedTerms {
  const float* vectors;
  absl::Span<const Term> terms;
  Buffer<RowId> rows;
};

// The terms of a step, grouped by row.
class Update {
 public:
  // Changes nothing yet. A row's terms are summed in the order given. Without
  // `storage`, the terms' rows may be any numbers, and only Norm may be called.
  Update(const RowStorage* storage, size_t dim,
         absl::Span<const PlacedTerms> terms, const Threads& threads);

  // Of the whole gradient.
  double Norm() const;

  // Bounds on the optimizer's state of the updated rows, or nothing if that or
  // a value would overflow. `gradient_bound` is the sum of the gradients'
  // bounds.
  std::optional<Magnitudes> StateAfter(const simd::Descent& descent,
                                       Magnitudes before,
                                       double gradient_bound) const;

  // Returns the largest magnitude of the new values, but for their rounding.
  // `storage` is the one that it was made for.
  float Apply(const simd::Descent& descent, RowStorage& storage) const;

  // Fills in the gradients and updates of a selection of rows. Changes no row.
  void Report(const simd::Descent& descent, StepReport& report) const;

 private:
  Magnitudes TryOnCopies(const simd::Descent& descent) const;

  const RowStorage* const storage_;
  const Threads& threads_;
  const size_t dim_;
  // The terms, sorted so that each row's lie together.
  Buffer<const float*> vectors_;
  Buffer<float> coefficients_;
  // Rows are spread over buckets, which are sorted and updated independently.
  std::vector<std::vector<simd::RowUpdate>> buckets_;
};

}  // namespace carls
