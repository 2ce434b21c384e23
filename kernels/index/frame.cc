#include "kernels/index/frame.h"

#include <algorithm>
#include <cmath>

#include "kernels/base/random.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

// Fewer rows are scored quickly however badly they are coded.
constexpr RowId kLeastFramedRows = 4096;
constexpr size_t kFrameSample = 127;
// A column counts as huge if it varies so many times as much as most.
constexpr double kHugeColumn = 6;
// An offset counts as large at so many times the scatter.
constexpr double kLargeOffset = 2;

double Median(std::vector<double> values) {
  const auto middle = values.begin() + values.size() / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

double ValueOr(const std::vector<float>& values, size_t i, double otherwise) {
  return values.empty() ? otherwise : values[i];
}

}  // namespace

// By medians, so that a few wild rows decide nothing.
Frame Frame::Fit(const Instant& rows, bool wide_bands) {
  if (rows.size() < kLeastFramedRows) return {};
  const size_t dim = rows.dim();
  const Instant::Reader reader(rows);
  const Buffer<float> sample(kFrameSample * dim);
  Random random(0);
  for (size_t i = 0; i < kFrameSample; ++i)
    reader.Read(random.Bits() % rows.size(), &sample[i * dim]);

  Frame frame = {false, rows.has_bias(), std::vector<float>(dim),
                 std::vector<float>(dim, 1)};
  std::vector<double> column(kFrameSample), deviations(dim);
  for (size_t d = 0; d < dim; ++d) {
    for (size_t i = 0; i < kFrameSample; ++i) column[i] = sample[i * dim + d];
    frame.centre[d] = Median(column);
    for (double& value : column) value = std::abs(value - frame.centre[d]);
    deviations[d] = Median(column);
  }
  const double usual = Median(deviations);
  bool stretched = false;
  double offset = 0;
  for (size_t d = 0; d < dim; ++d) {
    // The root shares a huge column evenly between the row and the query.
    if (usual > 0 && deviations[d] > kHugeColumn * usual) {
      frame.stretch[d] = std::exp2(
          std::min(20.0, std::round(std::log2(deviations[d] / usual) / 2)));
      stretched = true;
    }
    offset = std::hypot(offset, frame.centre[d] / frame.stretch[d]);
    frame.scatter = std::hypot(frame.scatter, deviations[d] / frame.stretch[d]);
  }
  if (!stretched) frame.stretch.clear();
  frame.centre_norm = simd::Norm(frame.centre.data(), dim);
  if (offset <= kLargeOffset * frame.scatter) frame.centre.clear();
  // Only narrow bands tell the rows that are near a centre from the others.
  frame.wide_bands = wide_bands && frame.centre.empty();
  return frame;
}

bool Frame::Outdates(const Frame& old) const {
  double moved = 0;
  for (size_t d = 0; d < std::max({centre.size(), stretch.size(),
                                   old.centre.size(), old.stretch.size()});
       ++d) {
    const double own = ValueOr(stretch, d, 1);
    if (std::abs(std::log2(own / ValueOr(old.stretch, d, 1))) > 1) return true;
    moved = std::hypot(
        moved, (ValueOr(centre, d, 0) - ValueOr(old.centre, d, 0)) / own);
  }
  return bias_bands > old.bias_bands || moved > 2 * kLargeOffset * scatter;
}

}  // namespace carls
