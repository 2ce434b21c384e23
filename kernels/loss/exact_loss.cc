#include "kernels/loss/exact_loss.h"

#include <algorithm>

#include "kernels/base/memory.h"
#include "kernels/base/packed_matrix.h"
#include "kernels/loss/score_scan.h"
#include "kernels/loss/softmax_loss.h"
#include "kernels/model/positives.h"
#include "kernels/model/similarity.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

constexpr size_t kExamplesAtOnce = 256;

}  // namespace

std::vector<simd::ExpSum> SumOverOthers(const Instant& rows, Batch batch,
                                        absl::Span<const RowId> positive_rows,
                                        const Threads& threads) {
  const Positives& positives = *batch.positives;
  const size_t dim = rows.dim();
  std::vector<simd::ExpSum> sums(positives.unmasked.size());
  threads.For(sums.size(), kExamplesAtOnce, [&](size_t begin, size_t end) {
    const size_t columns = end - begin;
    const Buffer<float> inputs(columns * dim);
    std::vector<Hole> holes;
    for (size_t c = 0; c < columns; ++c) {
      const size_t example = positives.unmasked[begin + c];
      std::copy_n(&batch.inputs[example * dim], dim, &inputs[c * dim]);
      for (RowId row : positive_rows.subspan(positives.starts[example],
                                             positives.count(example))) {
        if (row != kNoRow) holes.emplace_back(row, c);
      }
    }
    std::sort(holes.begin(), holes.end());
    const auto packed = PackedMatrix::TransposeOf(inputs.data(), columns, dim);
    const auto negatives = ScanScores(
        rows, packed.panels(), batch.unit_rows, holes, [](auto...) {}, threads);

    std::copy(negatives.begin(), negatives.end(), sums.begin() + begin);
  });
  return sums;
}

void ExactLoss(Batch batch, size_t dim, absl::Span<const float> positive_values,
               absl::Span<const simd::ExpSum> others,
               absl::Span<float> losses) {
  const Positives& positives = *batch.positives;
  const ScaledRows own(positive_values, dim, {batch.unit_rows}, {});
  std::vector<float> scores;
  std::vector<PositiveCorrection> uncorrected;
  for (size_t i = 0; i < losses.size(); ++i) {
    const size_t example = positives.unmasked[i];
    scores.resize(positives.count(example));
    for (size_t p = 0; p < scores.size(); ++p) {
      const float* row = own[positives.starts[example] + p];
      simd::Dots(&batch.inputs[example * dim], &row, 1, 1, dim, &scores[p]);
    }
    uncorrected.resize(scores.size());
    losses[i] =
        SoftmaxLoss(absl::MakeSpan(scores), uncorrected, others[i]).loss;
  }
}

}  // namespace carls
