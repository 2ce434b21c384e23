#pragma once

#include "kernels/model/options.h"
#include "kernels/rows/paged_array.h"
#include "kernels/simd/optimizers.h"
#include "kernels/simd/prefetch.h"
#include "kernels/simd/vectors.h"

namespace carls {

// The values and the optimizer state of numbered rows. It alone knows their
// layout. What is not asked for as it is stored goes in and out as float32. Not
// synchronised.
class RowStorage : public PagedArray {
 public:
  // They lie apart, so that a scan reads values alone. Each ends in any bias's.
  enum Part { kValues, kState };

  RowStorage(size_t dim, ValueType type, size_t state_floats, bool bias = false,
             std::shared_ptr<Backing> backing = nullptr)
      : PagedArray((dim + bias) * SizeOf(type), state_floats * sizeof(float),
                   std::move(backing)),
        dim_(dim),
        types_{type, ValueType::kFloat32},
        widths_{dim + bias, state_floats} {}

  size_t dim() const { return dim_; }
  bool has_bias() const { return width(kValues) > dim_; }
  ValueType type(Part part = kValues) const { return types_[part]; }
  // The numbers that a row has of this part, and their bytes.
  size_t width(Part part) const { return widths_[part]; }
  size_t bytes(Part part) const { return in_memory(part).width(); }
  size_t row_bytes() const { return bytes(kValues) + bytes(kState); }

  // A row as it is stored, for simd/ and for saves. It is good until the table
  // grows.
  const char* Stored(RowId row, Part part = kValues) const {
    return At(row, part);
  }
  // For pointers that this or Locate gave.
  simd::StoredRows View(const void* const* rows) const {
    return {type(), dim_, rows};
  }
  float BiasOf(const void* stored) const {
    float bias;
    simd::Widen(type(),
                static_cast<const char*>(stored) + dim_ * SizeOf(type()), 1,
                &bias);
    return bias;
  }

  void Prefetch(RowId row) const {
    if (!pager()) simd::PrefetchRow(Stored(row), bytes(kValues));
  }
  // Reads a row's values and then, if it is `biased`, any bias.
  void Read(RowId row, float* to, bool biased = false) const {
    simd::Widen(type(), Stored(row), biased ? width(kValues) : dim_, to);
  }
  // Replaces the part's numbers from the `first` on, by the nearest that its
  // type has.
  void Write(Part part, RowId row, absl::Span<const float> from,
             size_t first = 0) {
    simd::Narrow(type(part), from.data(), from.size(),
                 At(row, part) + first * SizeOf(type(part)));
  }
  void ResetState(RowId row, const Optimizer& optimizer) {
    optimizer.FillInitialState(dim_, StateOf(row));
    if (has_bias())
      optimizer.FillInitialState(1, StateOf(row) + optimizer.StateFloats(dim_));
  }
  // The row's part in Magnitudes::ratio.
  float Ratio(RowId row, const Optimizer& optimizer) const {
    if (optimizer.rule != Optimizer::Rule::kAdam ||
        type() != ValueType::kFloat16)
      return 0;
    const auto* m = reinterpret_cast<const float*>(Stored(row, kState));
    const auto ratio = [&](size_t i, size_t to_v) {
      return std::abs(m[i]) / (std::sqrt(m[i + to_v]) + optimizer.epsilon);
    };
    float most = has_bias() ? ratio(2 * dim_, 1) : 0;
    for (size_t i = 0; i < dim_; ++i) most = std::max(most, ratio(i, dim_));
    return most;
  }

  // These two are for rows in memory. How many lie in one piece from this on.
  size_t RunFrom(RowId row) const { return in_memory(kValues).RunFrom(row); }
  // Rows [begin, end) as they are stored, in as few pieces as they lie in.
  std::vector<absl::Span<char>> MutableBytes(Part part, RowId begin,
                                             RowId end) {
    std::vector<absl::Span<char>> pieces;
    for (size_t count; begin < end && width(part) > 0; begin += count) {
      count = std::min<size_t>(end - begin, in_memory(part).RunFrom(begin));
      pieces.emplace_back(At(begin, part), count * bytes(part));
    }
    return pieces;
  }

  // An update of this row with no terms yet. Only the methods below follow its
  // pointers.
  simd::RowUpdate UpdateOf(RowId row) const {
    return {At(row, kValues),          StateOf(row), nullptr, nullptr, 0,
            static_cast<uint32_t>(row)};
  }
  // As simd::UpdateRows. A bias does not decay, nor move without a gradient.
  float Descend(const simd::Descent& descent,
                absl::Span<const simd::RowUpdate> updates) {
    float largest[2] = {simd::UpdateRows(descent, type(), updates.data(),
                                         updates.size(), dim_)};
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
    largest[1] = simd::UpdateRows(
        {undecayed, descent.step, descent.scale, ~descent.noise}, type(),
        biases.data(), biases.size(), 1);
    return simd::MaxAbs(largest, 2);
  }

  // Does to rows of `copies`, from the first on, what Descend would do to
  // these, and leaves these as they are.
  float Preview(const simd::Descent& descent,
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

  // An empty storage in memory, for such rows as this has.
  RowStorage Like() const { return {dim_, type(), width(kState), has_bias()}; }

 private:
  float* StateOf(RowId row) const {
    return reinterpret_cast<float*>(At(row, kState));
  }

  const size_t dim_;
  const ValueType types_[2];
  const size_t widths_[2];
};

}  // namespace carls
