// Draws and losses on a NumberedTable.
#pragma once

#include "kernels/loss/exact_loss.h"
#include "kernels/loss/loss_gradient.h"
#include "kernels/loss/shared_loss.h"
#include "tests/cpp/numbered_table.h"

namespace carls::test {

inline constexpr Sampler kByFrequency = {Sampler::Distribution::kFrequency,
                                         0.75};
inline constexpr Sampler kSharedByFrequency = {
    Sampler::Distribution::kFrequency, 0.75, true};

// Calls `body` with all twelve, in parallel.
inline void ForEachSampler(absl::FunctionRef<void(Sampler)> body) {
  InParallel(12, [&](size_t number) {
    constexpr const char* kNames[] = {"uniform", "log-uniform", "frequency"};
    const Sampler sampler = {static_cast<Sampler::Distribution>(number % 3),
                             number % 3 == 2 ? 0.75f : 0, number >= 6,
                             number % 6 < 3};
    SCOPED_TRACE(::testing::Message()
                 << kNames[number % 3] << (sampler.shared ? ", shared" : "")
                 << (sampler.unique ? ", unique" : ""));
    body(sampler);
  });
}

// Each example's positives, in the forms that calls take.
struct Labels {
  explicit Labels(IdLists given)
      : ids(std::move(given)),
        views(ViewsOf(ids)),
        positives(views.lists(), KeyOf(kPadding)) {}
  Labels(const Labels&) = delete;

  const IdLists ids;
  const KeyListViews views;
  const Positives positives;
};

struct Slot {
  int64_t id;
  double log_count;
  // Of a positive: how often a shared draw hit it.
  int hits = 0;
};

// One example's part of a draw, without the void slots.
struct Slots {
  std::vector<Slot> positives, negatives;
};

inline std::vector<Slots> DrawSlots(NumberedTable& table, const Labels& labels,
                                    Sampler sampler, size_t num_samples) {
  const Positives& positives = labels.positives;
  const Sample sample = table.Draw({sampler, num_samples, false}, positives);
  std::vector<Slots> examples(positives.examples());
  for (int32_t example : positives.unmasked) {
    auto& [own, negatives] = examples[example];
    for (int p = positives.starts[example]; p < positives.starts[example + 1];
         ++p)
      own.push_back(
          {Int64Value(positives.keys[p]), sample.positive_log_counts[p]});
    const size_t first = sampler.shared ? 0 : example * sample.width;
    for (size_t i = first; i < first + sample.width; ++i) {
      if (sample.slots[i] == Sample::kVoid) continue;
      const int64_t id = Int64Value(sample.keys.keys()[sample.slots[i]]);
      const auto same = std::find_if(own.begin(), own.end(),
                                     [&](Slot slot) { return slot.id == id; });
      if (sampler.shared && same != own.end()) {
        ++same->hits;
      } else {
        negatives.push_back({id, sample.log_counts[i]});
      }
    }
  }
  return examples;
}

struct LossOptions {
  // Without a sampler, it is the exact loss.
  std::optional<Sampler> sampler;
  size_t num_samples = 0;
  Objective objective = {};
  Similarity similarity = {};
  Reduction reduction = Reduction::kMean;
  size_t hardest = 0;
};

// What a forward and a backward pass give.
struct Passes {
  Floats losses, to_inputs;
  float to_temperature = 0, to_offset = 0;
  Gradient to_rows = {};
};

// Each list, and then the best keys that are not in it.
inline IdLists WithHardest(NumberedTable& table, IdLists lists,
                           const Floats& inputs, const LossOptions& options) {
  Asked asked = {options.hardest, options.similarity.cosine};
  asked.exclude = lists;
  const Ids best = table.Search(inputs, asked).ids;
  for (size_t i = 0; i < best.size(); ++i)
    lists[i / asked.k].push_back(best[i]);
  return lists;
}

inline void Forward(NumberedTable& table, const LossCall& call,
                    const LossOptions& options) {
  const Positives& positives = call.examples.positives;
  if (!options.sampler) {
    calls::CopyRows copy = {positives.keys};
    table.Run(copy);
    return LossOfAllRows(copy.all, {}, call, true, table.threads);
  }
  const DrawRequest request = {*options.sampler, options.num_samples, false};
  if (request.sampler.shared) {
    return SharedLoss(table.Draw(request, positives), {}, call, request,
                      options.objective, table.threads);
  }
  const LaidOutLoss memo(call, Negatives::kPerExample, request.num_samples);
  table.Run(calls::PerExampleLoss{request, options.objective,
                                  call.examples.batch(), memo.parts});
  memo.Finish({});
}

// `upstream` has a value for each of the losses.
inline Passes Differentiate(NumberedTable& table, const IdLists& positives,
                            const Floats& inputs, const LossOptions& options,
                            const Floats& upstream = {1}) {
  IdLists longer;
  if (options.hardest > 0)
    longer = WithHardest(table, positives, inputs, options);
  const IdLists& lists = options.hardest > 0 ? longer : positives;
  Passes passes = {Floats(upstream.size()), Floats(inputs.size())};
  Floats counts(lists.size());
  const Memo memo;
  const KeyListViews views = ViewsOf(lists);
  const Positives listed(views.lists(), KeyOf(kPadding), options.hardest);
  Forward(table,
          {{listed, {inputs, table.dim(), options.similarity, table.threads}},
           {options.reduction, absl::MakeSpan(passes.losses),
            absl::MakeSpan(counts)},
           memo},
          options);
  passes.to_offset = SampledLossGradient(
      table.options(),
      {memo.view(), inputs, upstream, absl::MakeSpan(passes.to_inputs),
       passes.to_temperature, &passes.to_rows},
      table.threads);
  return passes;
}

}  // namespace carls::test
