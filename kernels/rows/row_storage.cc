#include "kernels/rows/row_storage.h"

namespace carls {

float RowStorage::Ratio(RowId row, const Optimizer& optimizer) const {
  if (optimizer.rule != Optimizer::Rule::kAdam || type() != ValueType::kFloat16)
    return 0;
  const auto* m = reinterpret_cast<const float*>(Stored(row, kState));
  const float* v = m + width(kValues);
  float most = 0;
  for (size_t i = 0; i < width(kValues); ++i)
    most =
        std::max(most, std::abs(m[i]) / (std::sqrt(v[i]) + optimizer.epsilon));
  return most;
}

std::vector<absl::Span<char>> RowStorage::MutableBytes(Part part, RowId begin,
                                                       RowId end) {
  std::vector<absl::Span<char>> pieces;
  for (size_t count; begin < end && width(part) > 0; begin += count) {
    count = std::min<size_t>(end - begin, parts_[part].RunFrom(begin));
    pieces.emplace_back(parts_[part][begin], count * bytes(part));
  }
  return pieces;
}

float RowStorage::Preview(const simd::Descent& descent,
                          absl::Span<const simd::RowUpdate> updates,
                          RowStorage& copies) const {
  copies.Reserve(updates.size());
  std::vector<simd::RowUpdate> copied(updates.begin(), updates.end());
  for (const simd::RowUpdate& update : updates) {
    simd::PrefetchRow(update.values, bytes(kValues));
    simd::PrefetchRow(update.state, bytes(kState));
  }
  for (size_t i = 0; i < copied.size(); ++i) {
    copies.Copy(*this, copied[i].number, i);
    copied[i].values = copies.parts_[kValues][i];
    copied[i].state = copies.StateOf(i);
  }
  return copies.Descend(descent, copied);
}

void RowStorage::Copy(const RowStorage& source, RowId from, RowId to) {
  for (Part part : {kValues, kState})
    std::copy_n(source.Stored(from, part), bytes(part), parts_[part][to]);
}

}  // namespace carls
