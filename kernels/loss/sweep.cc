#include "kernels/loss/sweep.h"

#include "kernels/base/packed_matrix.h"
#include "kernels/loss/example_loss.h"
#include "kernels/loss/score_scan.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

constexpr size_t kSweptTile = 4 * simd::kRowTile;

size_t BlockExamples(size_t dim) {
  return 2 * simd::kRowTile * std::clamp<size_t>(dim / 64, 1, 4);
}

// A block of examples, and its scores: a column for each, a line for each row.
class Block {
 public:
  Block(const Sweep& sweep, const Threads& threads)
      : sweep_(sweep),
        threads_(threads),
        dim_(sweep.dim),
        rows_(sweep.rows.size() / dim_),
        most_(std::min(BlockExamples(dim_), sweep.positives.unmasked.size())),
        // By the size alone, so that results do not depend on threads.
        part_rows_(kSweptTile * std::max<size_t>(4, rows_ / kSweptTile / 32)),
        parts_(CeilDiv(rows_, part_rows_)),
        inputs_(most_ * dim_),
        scores_(most_ * rows_),
        tile_shifts_(most_ * CeilDiv(rows_, kSweptTile)),
        partial_(sweep.to_inputs.empty() ? 0 : parts_ * most_ * dim_) {}

  void Run(SoftmaxFactor factor_of) {
    const size_t examples = sweep_.positives.unmasked.size();
    for (first_ = 0; first_ < examples; first_ += most_) {
      columns_ = std::min(most_, examples - first_);
      holes_ = GatherExamples({&sweep_.positives.unmasked[first_], columns_},
                              sweep_.positives, sweep_.places,
                              sweep_.inputs.data(), dim_, inputs_.data());
      std::vector<float> shifts, factors;
      for (simd::ExpSum sum : Score()) {
        factors.push_back(factor_of(first_ + shifts.size(), sum));
        shifts.push_back(sum.shift);
      }
      if (sweep_.to_inputs.empty() && sweep_.to_rows.empty()) continue;
      Differentiate(shifts.data(), factors.data());
      if (!sweep_.to_inputs.empty()) SumParts();
    }
  }

 private:
  // Leaves exp(score - shift), with a shift for each tile and column.
  std::vector<simd::ExpSum> Score() const {
    const auto packed =
        PackedMatrix::TransposeOf(inputs_.data(), columns_, dim_);
    std::vector<float> shifts(parts_ * columns_, simd::ExpSum().shift);
    std::vector<double> sums(parts_ * columns_);
    threads_.For(rows_, part_rows_, [&](size_t begin, size_t end) {
      const size_t at = begin / part_rows_ * columns_;
      auto hole =
          std::lower_bound(holes_.begin(), holes_.end(), Hole(begin, 0));
      for (size_t row = begin; row < end; row += kSweptTile) {
        threads_.ThrowIfCancelled();
        const size_t count = std::min(kSweptTile, end - row);
        float* tile = &scores_[row * columns_];
        simd::Multiply({&sweep_.rows[row * dim_], count, dim_, 1},
                       packed.panels(), {tile, columns_});
        for (; hole != holes_.end() && hole->first - row < count; ++hole)
          scores_[hole->first * columns_ + hole->second] = kVoidScore;
        simd::ExponentiateColumns(tile, count, columns_, &shifts[at],
                                  &sums[at]);
        std::copy_n(&shifts[at], columns_, ShiftsOf(row));
      }
    });
    std::vector<simd::ExpSum> totals(columns_);
    for (size_t i = 0; i < sums.size(); ++i)
      totals[i % columns_].Add({shifts[i], sums[i]});
    return totals;
  }

  void Differentiate(const float* shifts, const float* factors) const {
    const auto packed = PackedMatrix::Of(inputs_.data(), columns_, dim_);
    threads_.For(rows_, part_rows_, [&](size_t begin, size_t end) {
      const Buffer<float> room(
          simd::Panels{nullptr, kSweptTile, dim_}.floats());
      for (size_t row = begin; row < end; row += kSweptTile) {
        threads_.ThrowIfCancelled();
        const size_t count = std::min(kSweptTile, end - row);
        float* tile = &scores_[row * columns_];
        simd::RescaleColumns(tile, count, columns_, ShiftsOf(row), shifts,
                             factors);
        if (!sweep_.to_rows.empty())
          simd::Multiply({tile, count, columns_, 1}, packed.panels(),
                         {&sweep_.to_rows[row * dim_], dim_, first_ > 0});
        if (sweep_.to_inputs.empty()) continue;
        const simd::Panels rows = {room.data(), count, dim_};
        simd::PackRows(&sweep_.rows[row * dim_], 0, count, rows);
        simd::Multiply({tile, columns_, 1, columns_}, rows,
                       {&partial_[begin / part_rows_ * columns_ * dim_], dim_,
                        row > begin});
      }
    });
  }

  void SumParts() const {
    const size_t floats = columns_ * dim_;
    float* sum = &sweep_.to_inputs[first_ * dim_];
    std::fill_n(sum, floats, 0.0f);
    for (size_t part = 0; part < parts_; ++part)
      simd::AddScaled(&partial_[part * floats], 1, floats, sum);
  }

  float* ShiftsOf(size_t row) const {
    return &tile_shifts_[row / kSweptTile * columns_];
  }

  const Sweep& sweep_;
  const Threads& threads_;
  const size_t dim_, rows_, most_, part_rows_, parts_;
  const Buffer<float> inputs_, scores_, tile_shifts_;
  // Each part's share of the inputs' gradients.
  const Buffer<float> partial_;
  // The block's unmasked examples.
  size_t first_ = 0, columns_ = 0;
  std::vector<Hole> holes_;
};

}  // namespace

double SweepBytes(size_t rows, size_t dim) {
  return 4.0 * BlockExamples(dim) *
         (rows + std::min<size_t>(rows / 256, 64) * dim);
}

void Run(const Sweep& sweep, SoftmaxFactor factor, const Threads& threads) {
  if (sweep.positives.unmasked.empty())
    std::fill(sweep.to_rows.begin(), sweep.to_rows.end(), 0.0f);
  Block(sweep, threads).Run(factor);
}

}  // namespace carls
