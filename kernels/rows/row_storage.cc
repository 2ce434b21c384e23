#include "kernels/rows/row_storage.h"

#include <cmath>

#include "kernels/simd/vectors.h"

namespace carls {

double RowStorage::Norm(RowId row) const {
  const float* values = parts_[kValues][row];
  return std::sqrt(simd::WideDot(values, values, width(kValues)));
}

std::vector<absl::Span<char>> RowStorage::MutableBytes(Part part, RowId begin,
                                                       RowId end) {
  std::vector<absl::Span<char>> pieces;
  for (size_t count; begin < end && width(part) > 0; begin += count) {
    count = std::min<size_t>(end - begin, parts_[part].RunFrom(begin));
    pieces.emplace_back(reinterpret_cast<char*>(parts_[part][begin]),
                        count * width(part) * sizeof(float));
  }
  return pieces;
}

void RowStorage::Preview(const simd::Descent& descent, simd::RowUpdate update,
                         float* values, float* state) const {
  ReadValues(update, values);
  std::copy_n(update.state, width(kState), state);
  update.values = values;
  update.state = state;
  simd::UpdateRows(descent, &update, 1, width(kValues));
}

void RowStorage::Reserve(size_t rows) {
  for (auto& part : parts_) part.Reserve(rows);
}

void RowStorage::Copy(const RowStorage& source, RowId from, RowId to) {
  for (Part part : {kValues, kState}) source.Read(part, from, parts_[part][to]);
}

void RowStorage::Trim(size_t rows) {
  for (auto& part : parts_) part.Trim(rows);
}

void RowStorage::ShrinkTo(size_t rows) {
  for (auto& part : parts_) part.ShrinkTo(rows);
}

}  // namespace carls
