// Turns the terms of a step into one visit to each row.
#ifndef CARLS_KERNELS_TABLE_UPDATE_H_
#define CARLS_KERNELS_TABLE_UPDATE_H_

#include <algorithm>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "kernels/simd/optimizers.h"
#include "kernels/table/gradient.h"
#include "kernels/table/options.h"
#include "kernels/table/rows.h"
#include "kernels/table/store.h"

namespace carls {

// Upper bounds on the magnitude of all that a table stores. They let nearly
// every step prove that it cannot overflow without being tried first.
struct Magnitudes {
  void Cover(Magnitudes other) {
    values = std::max(values, other.values);
    slots = std::max(slots, other.slots);
  }
  double values = 0;
  double slots = 0;
};

inline Magnitudes InitialMagnitudes(const TableOptions& options) {
  return {options.initializer.Bound(), options.optimizer.initial_accumulator};
}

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
  // `rows`, the terms' rows may be any numbers, and only Norm may be called.
  Update(Rows* rows, size_t dim, absl::Span<const PlacedTerms> terms,
         const Threads& threads);

  // Of the whole gradient.
  double Norm() const;

  // The magnitudes after the update, or nothing if a value would not be finite.
  // `gradient_bound` is the sum of the gradients' bounds.
  std::optional<Magnitudes> Forecast(const simd::Descent& descent,
                                     Magnitudes before,
                                     double gradient_bound) const;

  void Apply(const simd::Descent& descent) const;

  // Fills in the gradients and updates of a selection of rows. Changes no row.
  void Report(const simd::Descent& descent, StepReport& report) const;

 private:
  // Updates a copy of the row, in `values` and `slots`.
  void Rehearse(const simd::Descent& descent, simd::RowUpdate update,
                float* values, absl::Span<float> slots) const;
  Magnitudes Rehearse(const simd::Descent& descent) const;

  const Threads& threads_;
  const size_t dim_;
  // The terms, sorted so that each row's lie together.
  Buffer<const float*> vectors_;
  Buffer<float> coefficients_;
  // Rows are spread over buckets, which are sorted and updated independently.
  std::vector<std::vector<simd::RowUpdate>> buckets_;
};

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_UPDATE_H_
