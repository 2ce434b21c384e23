#include "kernels/shards/fetched_loss.h"

#include <algorithm>

#include "kernels/base/memory.h"
#include "kernels/base/status.h"
#include "kernels/model/gradient.h"
#include "kernels/model/keys.h"
#include "kernels/model/packed_arrays.h"
#include "kernels/simd/vectors.h"

namespace carls {

absl::Status LossOfFetchedRows(Sample sample, const Positives& positives,
                               size_t dim, absl::Span<const float> listed_rows,
                               absl::Span<const float> negative_rows,
                               const LossCall& call, const Threads& threads) {
  if (listed_rows.size() != call.examples.positives.keys.size() * dim ||
      negative_rows.size() != sample.negatives.size() * dim ||
      !call.request.sampler.shared)
    return absl::InvalidArgumentError("The rows do not come from this draw.");
  sample.values =
      Buffer<float>(positives.keys.size() * dim + negative_rows.size());
  float* next = sample.values.data();
  for (size_t source : positives.sources)
    next = std::copy_n(&listed_rows[source * dim], dim, next);
  std::copy(negative_rows.begin(), negative_rows.end(), next);
  return LossOfSample(sample, positives, dim, {}, call, threads);
}

absl::Status FetchedRowsGradient(const TableOptions& options, Backward pass,
                                 float& offset_gradient,
                                 absl::Span<float> to_listed_rows,
                                 absl::Span<float> to_negative_rows,
                                 const Threads& threads) {
  const size_t dim = options.dim;
  CARLS_ASSIGN_OR_RETURN(const auto memo,
                         LossMemo::Open(pass.memo, options.key_type));
  const Keys listed = memo.keys.keys;
  if (memo.header.negatives != Negatives::kShared ||
      to_listed_rows.size() != listed.size() * dim ||
      to_negative_rows.size() != std::get<4>(memo.arrays).size() * dim)
    return ForeignMemoError();
  Gradient gradient;
  pass.rows = &gradient;
  CARLS_RETURN_IF_ERROR(
      SampledLossGradient(options, pass, offset_gradient, threads));

  const auto write = [&](Term term, float* row) {
    simd::Scale(&gradient.vectors[term.vector * dim], term.coefficient, dim,
                row);
  };
  std::fill(to_listed_rows.begin(), to_listed_rows.end(), 0.0f);
  std::fill(to_negative_rows.begin(), to_negative_rows.end(), 0.0f);
  const KeyLists lists = memo.keys.lists();
  const Positives positives(lists, options.padding_key, memo.header.hardest);
  const size_t hard = positives.hard_total();
  const size_t drawn = gradient.ref_terms.size() - hard;
  const Term* own_term = gradient.key_terms.data();
  const Term* hard_term = gradient.ref_terms.data() + drawn;
  for (size_t example : positives.unmasked) {
    const int64_t first_hard = lists.starts[example + 1] - positives.hardest;
    for (int64_t i = lists.starts[example]; i < first_hard; ++i) {
      if (listed[i] != options.padding_key)
        write(*own_term++, &to_listed_rows[i * dim]);
    }
    const size_t end = positives.starts[example + 1];
    for (size_t p = end - positives.hard_count(example); p < end; ++p)
      write(*hard_term++, &to_listed_rows[positives.sources[p] * dim]);
  }
  for (size_t i = 0; i < drawn; ++i)
    write(gradient.ref_terms[i], &to_negative_rows[i * dim]);
  return absl::OkStatus();
}

}  // namespace carls
