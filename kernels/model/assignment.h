#pragma once

#include "kernels/model/options.h"
#include "kernels/simd/vectors.h"

namespace carls {

// Upper bounds on the magnitude of all that a table stores. They let nearly
// every step prove that it cannot overflow without being tried first.
struct Magnitudes {
  void Cover(Magnitudes other) {
    values = std::max(values, other.values);
    state = std::max(state, other.state);
    ratio = std::max(ratio, other.ratio);
  }
  double values = 0;
  double state = 0;
  // Of Adam's m over its divisor, and only for float16 rows, which have too
  // little range for a bound from `state`.
  double ratio = 0;
};

inline Magnitudes InitialMagnitudes(const TableOptions& options) {
  return {options.initializer.Bound(), options.optimizer.initial_accumulator};
}

// What Assign writes. Empty `counts` or `state` leave those as they are.
struct Assignment {
  size_t state_width() const {
    return keys.empty() ? 0 : state.size() / keys.size();
  }

  Assignment WithoutFirst(size_t count, size_t dim) const {
    return {keys.subspan(count),
            values.subspan(count * (dim + biased)),
            counts.subspan(counts.empty() ? 0 : count),
            state.subspan(count * state_width()),
            first_state,
            biased};
  }

  Keys keys;
  absl::Span<const float> values;
  absl::Span<const int64_t> counts = {};
  // For each key, the same run of its state's floats, from `first_state` on.
  absl::Span<const float> state = {};
  int64_t first_state = 0;
  bool biased = false;  // Whether each row of `values` ends in its bias.
};

// The largest magnitude in `values`, which has rows of `width`, if all are
// finite.
inline float FiniteMagnitude(absl::string_view name,
                             absl::Span<const float> values, size_t width) {
  const float largest = simd::MaxAbs(values.data(), values.size());
  if (std::isfinite(largest)) return largest;
  const auto bad = std::find_if(values.begin(), values.end(),
                                [](float x) { return !std::isfinite(x); });
  Refuse(name, " holds ", *bad, " in row ", (bad - values.begin()) / width,
         ", but must be finite.");
}

// The magnitudes of what is assigned, if a table with `options` can hold it.
inline Magnitudes CheckAssignment(const Assignment& assignment,
                                  const TableOptions& options) {
  for (int64_t count : assignment.counts)
    CheckRange("One of counts", count, 0, kLargestCount);
  const int64_t all = options.optimizer.StateFloats(options.dim);
  const int64_t width = assignment.state_width();
  CheckRange("The width of slots", width, 0, all);
  CheckRange("first_slot", assignment.first_state, 0, all - width);
  const int64_t first_square =
      all - options.optimizer.SquareFloats(options.dim);
  for (size_t i = 0; i < assignment.state.size(); ++i) {
    if (assignment.state[i] < 0 &&
        assignment.first_state + static_cast<int64_t>(i % width) >=
            first_square) {
      Refuse("slots holds ", assignment.state[i], " in row ", i / width,
             ", but a sum of squares cannot be negative.");
    }
  }
  Magnitudes magnitudes;
  magnitudes.values = FiniteMagnitude("values", assignment.values,
                                      options.width(assignment.biased));
  CheckHeld("values reaches", magnitudes.values, options.value_type);
  magnitudes.state = FiniteMagnitude("slots", assignment.state, width);
  return magnitudes;
}

}  // namespace carls
