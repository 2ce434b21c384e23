#include "kernels/table/losses.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/table/limits.h"
#include "kernels/table/loss_memo.h"
#include "kernels/table/shared_loss.h"
#include "kernels/table/status.h"

namespace carls {
namespace {

// Room for a loss and its derivatives, with `columns` negatives an example.
absl::StatusOr<LossParts> LayOut(const LossCall& call,
                                 const Positives& positives, size_t dim,
                                 size_t columns, absl::Span<float> losses,
                                 LossHeader** header) {
  const bool shared = call.request.sampler.shared;
  const auto [cosine, temperature] = call.examples.similarity;
  const size_t count = positives.unmasked.size();
  const size_t stride = shared ? SharedStride(columns) : columns;
  const size_t own = positives.keys.size();
  CARLS_ASSIGN_OR_RETURN(
      const auto arrays,
      LossMemo::Create(
          call.allocate,
          {{}, stride, call.reduction, shared, cosine, temperature},
          call.examples.positives,
          {count * dim, count, own, count * stride,
           shared ? columns : count * stride,
           cosine ? (own + (shared ? columns : 0)) * dim : 0,
           cosine && !shared ? count * stride : 0},
          header));
  const auto [inputs, offsets, positive_slopes, negative_slopes, negatives,
              rows, own_slopes] = arrays;
  return LossParts{losses, inputs,    offsets, positive_slopes, negative_slopes,
                   stride, negatives, rows,    own_slopes};
}

// The batch as a store scores it.
class ScaledBatch {
 public:
  ScaledBatch(Examples examples, const Positives& positives, size_t dim,
              const Threads& threads)
      : inputs_(examples.inputs, dim, examples.similarity, threads),
        batch_{positives, inputs_.span(), examples.similarity.cosine} {}

  Batch batch() const { return batch_; }

 private:
  const ScaledRows inputs_;
  const Batch batch_;
};

}  // namespace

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

absl::Status LossOfSample(const Sample& sample, const Positives& positives,
                          size_t dim, Origin origin, const LossCall& call,
                          const Threads& threads) {
  const size_t columns = sample.negatives.size();
  // The negatives are packed twice, and for a cosine scaled and kept too.
  CARLS_RETURN_IF_ERROR(CheckMemory(
      (call.examples.similarity.cosine ? 16.0 : 8.0) * columns * dim,
      "This loss"));
  std::vector<float> losses(positives.unmasked.size());
  LossHeader* header;
  CARLS_ASSIGN_OR_RETURN(
      const LossParts parts,
      LayOut(call, positives, dim, columns, absl::MakeSpan(losses), &header));
  header->origin = origin;
  std::copy_n(sample.values.begin(), parts.positive_values.size(),
              parts.positive_values.begin());
  SharedLoss(sample,
             ExampleLoss(call.objective, call.request.sampler.redraws(),
                         call.request.num_samples, sample.table_size),
             ScaledBatch(call.examples, positives, dim, threads).batch(), dim,
             parts, threads);
  Reduce(losses, positives, call.reduction, call.outputs);
  return absl::OkStatus();
}

absl::Status SampledLoss(Table& table, const LossCall& call,
                         const Threads& threads) {
  const size_t dim = table.options().dim;
  const DrawRequest& request = call.request;
  const Positives positives(call.examples.positives,
                            table.options().padding_key);
  CARLS_RETURN_IF_ERROR(CheckSlots(positives, request.num_samples));
  // A per-example slot is a draw, a coefficient, a reference and later a term.
  const double slot_bytes = request.sampler.shared            ? 4
                            : call.examples.similarity.cosine ? 160
                                                              : 80;
  CARLS_RETURN_IF_ERROR(CheckMemory(
      slot_bytes * positives.examples() * request.num_samples, "This loss"));
  CARLS_ASSIGN_OR_RETURN(Store * store, table.Current(threads));
  if (request.sampler.shared) {
    CARLS_ASSIGN_OR_RETURN(
        const Sample sample,
        store->DrawSample(request, positives, {false, true}, threads));
    return LossOfSample(sample, positives, dim, table.NextOrigin(threads), call,
                        threads);
  }
  std::vector<float> losses(positives.unmasked.size());
  LossHeader* header;
  CARLS_ASSIGN_OR_RETURN(const LossParts parts,
                         LayOut(call, positives, dim, request.num_samples,
                                absl::MakeSpan(losses), &header));
  CARLS_RETURN_IF_ERROR(store->PerExampleLoss(
      request, call.objective,
      ScaledBatch(call.examples, positives, dim, threads).batch(), parts,
      threads));
  header->origin = table.NextOrigin(threads);
  Reduce(losses, positives, call.reduction, call.outputs);
  return absl::OkStatus();
}

absl::Status FullSoftmaxLoss(Table& table, Examples examples,
                             Reduction reduction, LossOutputs outputs,
                             const Threads& threads) {
  const Positives positives(examples.positives, table.options().padding_key);
  CARLS_ASSIGN_OR_RETURN(Store * store, table.Current(threads));
  std::vector<float> losses(positives.unmasked.size());
  CARLS_RETURN_IF_ERROR(store->ExactLoss(
      ScaledBatch(examples, positives, table.options().dim, threads).batch(),
      absl::MakeSpan(losses), threads));
  Reduce(losses, positives, reduction, outputs);
  return absl::OkStatus();
}

}  // namespace carls
