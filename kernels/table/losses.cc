#include "kernels/table/losses.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/simd/vectors.h"
#include "kernels/table/limits.h"
#include "kernels/table/shared_loss.h"
#include "kernels/table/status.h"

namespace carls {
namespace {

struct Header {
  int64_t ticket;
  size_t stride;
  Reduction reduction;
  int32_t shared;
};

// The arrays are the derivatives of LossParts, in their order.
using LossMemo = Memo<Header, float, float, float, float, RowRef>;

double Divisor(Reduction reduction, const Positives& positives) {
  return reduction == Reduction::kMean
             ? std::max<size_t>(positives.unmasked.size(), 1)
             : 1;
}

void Reduce(absl::Span<const float> losses, const Positives& positives,
            Reduction reduction, LossOutputs outputs) {
  for (size_t i = 0; i < positives.examples(); ++i)
    outputs.positive_counts[i] = positives.count(i);
  if (reduction != Reduction::kNone) {
    outputs.loss[0] = std::accumulate(losses.begin(), losses.end(), 0.0) /
                      Divisor(reduction, positives);
    return;
  }
  std::fill(outputs.loss.begin(), outputs.loss.end(), 0.0f);
  for (size_t i = 0; i < losses.size(); ++i)
    outputs.loss[positives.unmasked[i]] = losses[i];
}

}  // namespace

absl::Status CheckSlots(const Positives& positives, int64_t num_samples) {
  if (positives.most > static_cast<size_t>(num_samples)) {
    return absl::InvalidArgumentError(
        absl::StrCat("An example of positive_keys has ", positives.most,
                     " distinct positives, but num_samples is ", num_samples,
                     ". It counts positives and negatives together."));
  }
  const size_t slots = positives.examples() * num_samples;
  if (slots <= kMaxBatch) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      positives.examples(), " examples with num_samples ", num_samples,
      " have ", slots, " slots, but a batch may have ", kMaxBatch, "."));
}

absl::Status SampledLoss(Table& table, Examples examples,
                         const DrawRequest& request, const Objective& objective,
                         Reduction reduction, LossOutputs outputs,
                         AllocateMemo allocate, const Threads& threads) {
  const size_t dim = table.options().dim;
  const Positives positives(examples.positives, table.options().padding_key);
  CARLS_RETURN_IF_ERROR(CheckSlots(positives, request.num_samples));
  const bool shared = request.sampler.shared;
  // A per-example slot is a draw, a coefficient, a reference and later a term.
  CARLS_RETURN_IF_ERROR(CheckMemory(
      (shared ? 4.0 : 80.0) * positives.examples() * request.num_samples,
      "This loss"));
  CARLS_ASSIGN_OR_RETURN(Store * store, table.Current(threads));

  const size_t count = positives.unmasked.size();
  std::vector<float> losses(count);
  const auto lay_out = [&](size_t stride,
                           size_t refs) -> absl::StatusOr<LossParts> {
    CARLS_ASSIGN_OR_RETURN(
        const auto arrays,
        LossMemo::Create(
            allocate, {table.NextTicket(), stride, reduction, shared},
            examples.positives,
            {count * dim, count, positives.keys.size(), count * stride, refs}));
    const auto [inputs, offsets, own, others, negatives] = arrays;
    return LossParts{absl::MakeSpan(losses),
                     inputs,
                     offsets,
                     own,
                     others,
                     stride,
                     negatives};
  };
  const Batch batch = {positives, examples.inputs};
  if (shared) {
    CARLS_ASSIGN_OR_RETURN(
        const Sample sample,
        store->DrawSample(request, positives, false, threads));
    const size_t columns = sample.negatives.size();
    // The negatives are packed twice.
    CARLS_RETURN_IF_ERROR(CheckMemory(8.0 * columns * dim, "This loss"));
    CARLS_ASSIGN_OR_RETURN(const LossParts parts,
                           lay_out(SharedStride(columns), columns));
    SharedLoss(sample,
               ExampleLoss(objective, request.num_samples, sample.table_size),
               batch, dim, parts, threads);
  } else {
    CARLS_ASSIGN_OR_RETURN(
        const LossParts parts,
        lay_out(request.num_samples, count * request.num_samples));
    CARLS_RETURN_IF_ERROR(
        store->PerExampleLoss(request, objective, batch, parts, threads));
  }
  Reduce(losses, positives, reduction, outputs);
  return absl::OkStatus();
}

absl::Status SampledLossGradient(const TableOptions& options,
                                 const Backward& pass, float& offset_gradient,
                                 const Threads& threads) {
  const size_t dim = options.dim;
  CARLS_ASSIGN_OR_RETURN(const auto memo,
                         LossMemo::Open(pass.memo, options.key_type));
  const Header& header = memo.header;
  const auto [input_gradients, offsets, own, others, negatives] = memo.arrays;
  const Positives positives(memo.keys.lists(), options.padding_key);
  const size_t count = positives.unmasked.size();
  const bool per_example = header.reduction == Reduction::kNone;
  if (pass.inputs.size() != positives.examples() * dim ||
      input_gradients.size() != count * dim || offsets.size() != count ||
      own.size() != positives.keys.size() || header.stride > kMaxBatch ||
      others.size() != count * header.stride ||
      (header.shared ? header.stride != SharedStride(negatives.size())
                     : negatives.size() != others.size()) ||
      pass.upstream.size() != (per_example ? positives.examples() : 1)) {
    return ForeignMemoError();
  }

  std::vector<float> weights(count);
  double offset = 0;
  for (size_t i = 0; i < count; ++i) {
    weights[i] = pass.upstream[per_example ? positives.unmasked[i] : 0] /
                 Divisor(header.reduction, positives);
    offset += double{weights[i]} * offsets[i];
  }
  offset_gradient = offset;
  const auto weigh = [&](size_t i, const float* from, float* to) {
    simd::Scale(from, weights[i], dim, to);
  };
  if (count < positives.examples())
    std::fill(pass.input_gradients.begin(), pass.input_gradients.end(), 0.0f);
  for (size_t i = 0; i < count; ++i) {
    weigh(i, &input_gradients[i * dim],
          &pass.input_gradients[positives.unmasked[i] * dim]);
  }
  if (pass.rows == nullptr) return absl::OkStatus();

  // The vectors are the weighted inputs, then the shared negatives' gradients.
  Gradient& rows = *pass.rows;
  rows.ticket = header.ticket;
  const size_t shared_rows = header.shared && count > 0 ? negatives.size() : 0;
  rows.vectors = Buffer<float>((count + shared_rows) * dim);
  std::vector<Term> positive_terms;
  for (int32_t i = 0; i < static_cast<int32_t>(count); ++i) {
    const size_t example = positives.unmasked[i];
    weigh(i, &pass.inputs[example * dim], &rows.vectors[i * dim]);
    for (float coefficient :
         own.subspan(positives.starts[example], positives.count(example))) {
      positive_terms.push_back({i, coefficient});
    }
  }
  rows.SetPositives(memo.keys.lists(), options.padding_key, positives,
                    positive_terms);

  if (header.shared) {
    SharedNegativeGradients(others.data(), shared_rows, rows.vectors.data(),
                            count, dim, rows.vectors.data() + count * dim,
                            threads);
    rows.refs.assign(negatives.begin(), negatives.begin() + shared_rows);
    for (size_t i = 0; i < shared_rows; ++i) {
      rows.ref_terms.push_back({static_cast<int32_t>(count + i), 1});
    }
    return absl::OkStatus();
  }
  rows.refs.reserve(negatives.size());
  rows.ref_terms.reserve(negatives.size());
  for (int32_t i = 0; i < static_cast<int32_t>(count); ++i) {
    for (size_t slot = i * header.stride; slot < (i + 1) * header.stride;
         ++slot) {
      if (negatives[slot].row == kNoRow) break;
      rows.refs.push_back(negatives[slot]);
      rows.ref_terms.push_back({i, others[slot]});
    }
  }
  return absl::OkStatus();
}

absl::Status FullSoftmaxLoss(Table& table, Examples examples,
                             Reduction reduction, LossOutputs outputs,
                             const Threads& threads) {
  const Positives positives(examples.positives, table.options().padding_key);
  CARLS_ASSIGN_OR_RETURN(Store * store, table.Current(threads));
  std::vector<float> losses(positives.unmasked.size());
  CARLS_RETURN_IF_ERROR(store->ExactLoss({positives, examples.inputs},
                                         absl::MakeSpan(losses), threads));
  Reduce(losses, positives, reduction, outputs);
  return absl::OkStatus();
}

}  // namespace carls
