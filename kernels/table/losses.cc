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
            allocate, {table.waiting().NextTicket(), stride, reduction, shared},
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
  const size_t shared_rows = header.shared && count > 0 ? negatives.size() : 0;
  // The weighted inputs, then the shared negatives' gradients.
  Buffer<float> vectors(pass.rows ? (count + shared_rows) * dim : 0);
  if (count < positives.examples())
    std::fill(pass.input_gradients.begin(), pass.input_gradients.end(), 0.0f);
  threads.For(count, Grain(2 * dim),
              [&, from = input_gradients](size_t begin, size_t end) {
                for (size_t i = begin; i < end; ++i) {
                  const size_t at = positives.unmasked[i] * dim;
                  simd::Scale(&from[i * dim], weights[i], dim,
                              &pass.input_gradients[at]);
                  if (pass.rows)
                    simd::Scale(&pass.inputs[at], weights[i], dim,
                                &vectors[i * dim]);
                }
              });
  if (pass.rows == nullptr) return absl::OkStatus();

  Gradient& rows = *pass.rows;
  rows.ticket = header.ticket;
  rows.vectors = std::move(vectors);
  std::vector<Term> positive_terms;
  positive_terms.reserve(own.size());
  for (int32_t i = 0; i < static_cast<int32_t>(count); ++i) {
    const size_t example = positives.unmasked[i];

    for (float coefficient :
         own.subspan(positives.starts[example], positives.count(example))) {
      positive_terms.push_back({i, coefficient});
    }
  }
  rows.SetPositives(memo.keys.lists(), options.padding_key, positives,
                    positive_terms);

  const size_t terms = header.shared ? shared_rows : negatives.size();
  rows.refs = Buffer<RowRef>(terms);
  rows.ref_terms = Buffer<Term>(terms);
  if (header.shared) {
    SharedNegativeGradients(others.data(), shared_rows, rows.vectors.data(),
                            count, dim, rows.vectors.data() + count * dim,
                            threads);
    std::copy_n(negatives.begin(), terms, rows.refs.begin());
    for (size_t i = 0; i < terms; ++i)
      rows.ref_terms[i] = {static_cast<int32_t>(count + i), 1};
    return absl::OkStatus();
  }
  const size_t stride = header.stride;
  threads.For(
      count, Grain(8 * stride),
      [&, refs = negatives, coefficients = others](size_t begin, size_t end) {
        std::copy_n(refs.data() + begin * stride, (end - begin) * stride,
                    rows.refs.data() + begin * stride);
        for (size_t i = begin; i < end; ++i) {
          for (size_t slot = i * stride; slot < (i + 1) * stride; ++slot)
            rows.ref_terms[slot] = {static_cast<int32_t>(i),
                                    coefficients[slot]};
        }
      });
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
