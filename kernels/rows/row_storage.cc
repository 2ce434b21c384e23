#include "kernels/rows/row_storage.h"

#include <cmath>

#include "kernels/simd/vectors.h"

namespace carls {

double RowStorage::Norm(RowId row) const {
  const float* values = parts_[kValues][row];
  return std::sqrt(simd::WideDot(values, values, width(kValues)));
}

template <class Piece>
std::vector<Piece> RowStorage::Pieces(Part part, size_t begin,
                                      size_t end) const {
  std::vector<Piece> pieces;
  for (size_t count; begin < end && width(part) > 0; begin += count) {
    count = std::min(end - begin, parts_[part].RunFrom(begin));
    pieces.emplace_back(reinterpret_cast<char*>(parts_[part][begin]),
                        count * width(part) * sizeof(float));
  }
  return pieces;
}

std::vector<absl::string_view> RowStorage::Bytes(Part part, RowId begin,
                                                 RowId end) const {
  return Pieces<absl::string_view>(part, begin, end);
}

std::vector<absl::Span<char>> RowStorage::MutableBytes(Part part, RowId begin,
                                                       RowId end) {
  return Pieces<absl::Span<char>>(part, begin, end);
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

void RowStorage::Move(RowId from, RowId to) {
  for (auto& part : parts_) std::copy_n(part[from], part.width(), part[to]);
}

void RowStorage::Trim(size_t rows) {
  for (auto& part : parts_) part.Trim(rows);
}

void RowStorage::ShrinkTo(size_t rows) {
  for (auto& part : parts_) part.ShrinkTo(rows);
}

}  // namespace carls
