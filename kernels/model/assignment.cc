#include "kernels/model/assignment.h"

#include "kernels/simd/vectors.h"

namespace carls {

float FiniteMagnitude(absl::string_view name, absl::Span<const float> values,
                      size_t width) {
  const float largest = simd::MaxAbs(values.data(), values.size());
  if (std::isfinite(largest)) return largest;
  const auto bad = std::find_if(values.begin(), values.end(),
                                [](float x) { return !std::isfinite(x); });
  Refuse(name, " holds ", *bad, " in row ", (bad - values.begin()) / width,
         ", but must be finite.");
}

Magnitudes CheckAssignment(const Assignment& assignment,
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
