// The passes of a table's lookups and losses that train, over any store.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/base/memory.h"
#include "kernels/client/client.h"
#include "kernels/loss/exact_loss.h"
#include "kernels/loss/logits.h"
#include "kernels/loss/losses.h"
#include "kernels/loss/shared_loss.h"
#include "kernels/model/keys.h"
#include "kernels/model/packed_arrays.h"
#include "kernels/store/calls.h"

namespace carls {

struct LookupHeader {
  Origin origin;
  int32_t counted;
  float temperature;  // Unless it is 0, the rows end in their biases.
};

using LookupMemo = PackedArrays<LookupHeader>;

// With `counted`, the gradient counts its keys and creates their rows.
inline void WriteLookupMemo(Client& table, Keys keys, bool counted,
                            float temperature, AllocateMemo allocate) {
  const int64_t starts[] = {0, static_cast<int64_t>(keys.size())};
  LookupMemo::Create(allocate, {table.NextOrigin(), counted, temperature},
                     {keys, starts}, {});
}

// `upstream` has a row for each key.
inline Gradient LookupGradient(const TableOptions& options,
                               absl::string_view memo,
                               absl::Span<const float> upstream,
                               const Threads& threads) {
  auto contents = LookupMemo::Open(memo, options.key_type);
  const float temperature = contents.header.temperature;
  const size_t dim = options.width(temperature > 0), width = options.width();
  const Keys keys = contents.keys.lists().keys;
  if (upstream.size() != keys.size() * dim) RefuseForeignMemo();
  CheckMemory(4.0 * upstream.size(), "This gradient");

  Gradient gradient;
  gradient.origin = contents.header.origin;
  gradient.counted = contents.header.counted != 0;
  if (temperature > 0) gradient.temperature = temperature;
  std::vector<size_t> sources;
  sources.reserve(keys.size());
  gradient.key_terms.reserve(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    if (SameKey(keys[i], options.padding_key)) continue;
    gradient.key_terms.push_back({static_cast<int32_t>(sources.size()), 1});
    sources.push_back(i);
  }
  if (sources.size() == keys.size()) {
    gradient.keys = std::move(contents.keys).Own();
  } else {
    std::vector<Key> kept(sources.size());
    for (size_t i = 0; i < kept.size(); ++i) kept[i] = keys[sources[i]];
    gradient.keys = OwnedKeys(kept);
  }
  gradient.vectors = Buffer<float>(sources.size() * width);
  threads.For(sources.size(), Grain(dim), [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      gradient.vectors[(i + 1) * width - 1] = 0;
      std::copy_n(&upstream[sources[i] * dim], dim,
                  &gradient.vectors[i * width]);
    }
  });
  return gradient;
}

inline void SampledLoss(Client& table, const LossCall& call,
                        const DrawRequest& request, const Objective& objective,
                        const Threads& threads) {
  const auto& [positives, inputs] = call.examples;
  CheckSlots(positives, request.num_samples);
  // A per-example slot is a draw, a coefficient, a reference and later a term.
  const auto [cosine, temperature, bias] = inputs.similarity;
  const double slot_bytes =
      request.sampler.shared ? 4 : 80 * (1 + cosine + (cosine && bias));
  CheckMemory(slot_bytes * positives.examples() * request.num_samples,
              "This loss");
  if (request.sampler.shared) {
    calls::DrawSample draw = {request, &positives, {false, true}};
    table.Run(draw, threads);
    return SharedLoss(draw.sample, table.NextOrigin(), call, request, objective,
                      threads);
  }
  const LaidOutLoss memo(call, Negatives::kPerExample, request.num_samples);
  table.Run(calls::PerExampleLoss{request, objective, call.examples.batch(),
                                  memo.parts},
            threads);
  memo.Finish(table.NextOrigin());
}

inline void SampledLogits(Client& table, const Examples& examples,
                          const DrawRequest& request,
                          const LogitsOutputs& outputs,
                          const Threads& threads) {
  CheckSlots(examples.positives, request.num_samples);
  calls::DrawSample draw = {request, &examples.positives, {true, true}};
  table.Run(draw, threads);
  LogitsOfSample(draw.sample, table.NextOrigin(), examples, request, outputs,
                 threads);
}

inline void FullSoftmaxLoss(Client& table, const Examples& examples,
                            LossOutputs outputs, const Threads& threads) {
  std::vector<float> losses(examples.positives.unmasked.size());
  table.Run(calls::ExactLoss{examples.batch(), absl::MakeSpan(losses)},
            threads);
  Reduce(losses, examples.positives, outputs);
}

// The same loss, with a memo for its gradient.
inline void TrainedSoftmaxLoss(Client& table, const LossCall& call,
                               bool trains_rows, const Threads& threads) {
  calls::CopyRows copy = {call.examples.positives.keys};
  if (!copy.keys.empty()) table.Run(copy, threads);
  LossOfAllRows(copy.all, table.NextOrigin(), call, trains_rows, threads);
}

}  // namespace carls
