#include "kernels/rows/row_storage.h"

namespace carls {

float RowStorage::Ratio(RowId row, const Optimizer& optimizer) const {
  if (optimizer.rule != Optimizer::Rule::kAdam || type() != ValueType::kFloat16)
    return 0;
  const auto* m = reinterpret_cast<const float*>(Stored(row, kState));
  const auto ratio = [&](size_t i, size_t to_v) {
    return std::abs(m[i]) / (std::sqrt(m[i + to_v]) + optimizer.epsilon);
  };
  float most = has_bias() ? ratio(2 * dim_, 1) : 0;
  for (size_t i = 0; i < dim_; ++i) most = std::max(most, ratio(i, dim_));
  return most;
}

float RowStorage::Descend(const simd::Descent& descent,
                          absl::Span<const simd::RowUpdate> updates) {
  float largest[2] = {
      simd::UpdateRows(descent, type(), updates.data(), updates.size(), dim_)};
  if (!has_bias()) return largest[0];
  Optimizer undecayed = descent.optimizer;
  undecayed.weight_decay = 0;
  static constexpr float kOne = 1;
  static constexpr const float* kVectors[] = {&kOne};
  std::vector<simd::RowUpdate> biases;
  biases.reserve(updates.size());
  for (const simd::RowUpdate& row : updates) {
    if (row.bias == 0) continue;
    biases.push_back({static_cast<char*>(row.values) + dim_ * SizeOf(type()),
                      row.state + undecayed.StateFloats(dim_), kVectors,
                      &row.bias, 1, row.number});
  }
  largest[1] =
      simd::UpdateRows({undecayed, descent.step, descent.scale, ~descent.noise},
                       type(), biases.data(), biases.size(), 1);
  return simd::MaxAbs(largest, 2);
}

std::vector<absl::Span<char>> RowStorage::MutableBytes(Part part, RowId begin,
                                                       RowId end) {
  std::vector<absl::Span<char>> pieces;
  for (size_t count; begin < end && width(part) > 0; begin += count) {
    count = std::min<size_t>(end - begin, in_memory(part).RunFrom(begin));
    pieces.emplace_back(At(begin, part), count * bytes(part));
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
    for (Part part : {kValues, kState})
      std::copy_n(Stored(copied[i].number, part), bytes(part),
                  copies.At(i, part));
    copied[i].values = copies.At(i, kValues);
    copied[i].state = copies.StateOf(i);
  }
  return copies.Descend(descent, copied);
}

}  // namespace carls
