#include "kernels/loss/logits.h"

#include "kernels/simd/vectors.h"

namespace carls {
namespace {

struct LogitsHeader {
  Origin origin;
  size_t num_samples;
  int32_t cosine;
  float temperature;
};

// The arrays are Sample::values, Sample::negatives, and for each slot its row
// in those values, or Sample::kVoid.
using LogitsMemo = PackedArrays<LogitsHeader, float, RowRef, int32_t>;

}  // namespace

void PlaceSlots(const Sample& sample, const Positives& positives, bool shared,
                size_t example, absl::Span<int32_t> places, float* log_counts) {
  std::fill(places.begin(), places.end(), Sample::kVoid);
  std::fill_n(log_counts, places.size(), 0.0f);
  const size_t first = positives.starts[example];
  const size_t own = positives.count(example);
  for (size_t p = 0; p < own; ++p) {
    places[p] = first + p;
    log_counts[p] = sample.positive_log_counts[first + p];
  }
  const int32_t* own_places = sample.positive_places.data() + first;
  std::vector<int32_t> twins(own_places, own_places + own);
  std::sort(twins.begin(), twins.end());
  size_t drawn = shared ? 0 : example * sample.width;
  for (size_t slot = shared ? positives.most : own; slot < places.size();
       ++slot, ++drawn) {
    const int32_t negative = sample.slots[drawn];
    if (negative == Sample::kVoid ||
        std::binary_search(twins.begin(), twins.end(), negative))
      continue;
    places[slot] = positives.keys.size() + negative;
    log_counts[slot] = sample.log_counts[drawn];
  }
}

void LogitsOfSample(const Sample& sample, Origin origin,
                    const Examples& examples, const DrawRequest& request,
                    const LogitsOutputs& outputs, const Threads& threads) {
  const Positives& positives = examples.positives;
  const ScaledRows& inputs = examples.inputs;
  const size_t dim = inputs.dim, width = request.num_samples;
  const auto [values, negatives, all_places] = LogitsMemo::Create(
      outputs.allocate,
      {origin, width, inputs.similarity.cosine, inputs.similarity.temperature},
      positives.lists,
      {sample.values.size(), sample.negatives.size(),
       positives.examples() * width});
  std::copy(sample.values.begin(), sample.values.end(), values.begin());
  std::copy(sample.negatives.begin(), sample.negatives.end(),
            negatives.begin());

  const ScaledRows scaled = inputs.Match(sample.values.span(), threads);
  const std::vector<float> zeros(dim);
  const size_t positive_count = positives.keys.size();
  threads.For(
      positives.examples(), Grain(width * (dim + 32)),
      [&, all_places = all_places](size_t begin, size_t end) {
        std::vector<const void*> rows(width);
        for (size_t example = begin; example < end; ++example) {
          const size_t at = example * width;
          const auto places = all_places.subspan(at, width);
          PlaceSlots(sample, positives, request.sampler.shared, example, places,
                     outputs.log_counts + at);
          for (size_t s = 0; s < width; ++s) {
            rows[s] =
                places[s] == Sample::kVoid ? zeros.data() : scaled[places[s]];
          }
          simd::Dots(inputs[example], {ValueType::kFloat32, dim, rows.data()},
                     width, width, outputs.logits + at, nullptr);
          const size_t own = positives.count(example);
          outputs.mask[example] = own > 0;
          for (size_t s = 0; s < width; ++s) {
            const bool filled = places[s] != Sample::kVoid;
            float& logit = outputs.logits[at + s];
            logit = filled ? logit - outputs.log_counts[at + s] : kVoidLogit;
            outputs.labels[at + s] = s < own;
            outputs.keys(at + s,
                         !filled ? positives.padding
                         : s < own
                             ? positives.keys[places[s]]
                             : sample.keys.keys()[places[s] - positive_count]);
            if (outputs.weights)
              std::copy_n(
                  filled ? &sample.values[places[s] * dim] : zeros.data(), dim,
                  outputs.weights + (at + s) * dim);
          }
        }
      });
}

void SampledLogitsGradient(const TableOptions& options, const Backward& pass,
                           absl::Span<const float> weights_upstream,
                           const Threads& threads) {
  const size_t dim = options.width();
  const auto memo = LogitsMemo::Open(pass.memo, options.key_type);
  const auto values = std::get<0>(memo.arrays);
  const auto negatives = std::get<1>(memo.arrays);
  const auto places = std::get<2>(memo.arrays);
  const Positives positives(memo.keys.lists(), options.padding_key);
  const absl::Span<const float> upstream = pass.upstream;
  const size_t width = memo.header.num_samples;
  const size_t positive_count = positives.keys.size();
  const int64_t row_count = positive_count + negatives.size();
  if (width > kMaxCount || pass.inputs.size() != positives.examples() * dim ||
      values.size() != row_count * dim ||
      places.size() != positives.examples() * width ||
      upstream.size() != places.size() ||
      (!weights_upstream.empty() &&
       weights_upstream.size() != places.size() * dim) ||
      std::any_of(places.begin(), places.end(), [&](int32_t place) {
        return place < Sample::kVoid || place >= row_count;
      })) {
    RefuseForeignMemo();
  }
  const auto for_slots = [&](size_t example, const auto& visit) {
    for (size_t slot = example * width; slot < (example + 1) * width; ++slot) {
      if (places[slot] != Sample::kVoid) visit(slot, places[slot]);
    }
  };

  const Similarity similarity = {memo.header.cosine != 0,
                                 memo.header.temperature, options.bias};
  const ScaledRows inputs(pass.inputs, dim, similarity, threads);
  const ScaledRows scaled = inputs.Match(values, threads);
  threads.For(
      positives.examples(), Grain(width * dim), [&](size_t begin, size_t end) {
        std::vector<const void*> slot_rows;
        std::vector<float> weights;
        for (size_t example = begin; example < end; ++example) {
          slot_rows.clear();
          weights.clear();
          if (positives.count(example) > 0) {
            for_slots(example, [&](size_t slot, size_t place) {
              slot_rows.push_back(scaled[place]);
              weights.push_back(upstream[slot]);
            });
          }
          simd::WeightedSum({ValueType::kFloat32, dim, slot_rows.data()},
                            weights.data(), weights.size(),
                            &pass.input_gradients[example * dim]);
        }
      });
  pass.temperature_gradient = inputs.Unscale(pass.input_gradients, threads);
  Gradient* rows = pass.rows;
  if (rows == nullptr) return;

  // A vector for each row read. Each task sums its own rows, in slot order.
  rows->origin = memo.header.origin;
  rows->cosine = similarity.cosine;
  if (similarity.bias) rows->temperature = similarity.temperature;
  rows->vectors = Buffer<float>(values.size());
  std::vector<char> touched(row_count);
  const size_t grain =
      std::max(CeilDiv(row_count, threads.count()), Grain(dim) / 8 + 1);
  threads.For(row_count, grain, [&](size_t begin, size_t end) {
    std::fill_n(&rows->vectors[begin * dim], (end - begin) * dim, 0.0f);
    const auto add = [&](const auto& vector_of, const auto& factor_of) {
      for (size_t example : positives.unmasked) {
        for_slots(example, [&](size_t slot, size_t place) {
          if (place < begin || place >= end) return;
          touched[place] = true;
          simd::AddScaled(vector_of(example, slot), factor_of(slot), dim,
                          &rows->vectors[place * dim]);
        });
      }
    };
    add([&](size_t example, size_t) { return inputs[example]; },
        [&](size_t slot) { return upstream[slot]; });
    for (size_t place = begin; similarity.cosine && place < end; ++place)
      UnscaleGradient(&values[place * dim], dim, similarity.OfRows(),
                      &rows->vectors[place * dim]);
    if (weights_upstream.empty()) return;
    add([&](size_t, size_t slot) { return &weights_upstream[slot * dim]; },
        [](size_t) { return 1.0f; });
  });
  std::vector<Term> positive_terms;
  for (size_t p = 0; p < positive_count; ++p)
    positive_terms.push_back({static_cast<int32_t>(p), 1});
  rows->refs = Buffer<RowRef>(negatives.size());
  rows->ref_terms = Buffer<Term>(negatives.size());
  for (size_t i = 0; i < negatives.size(); ++i) {
    const int32_t place = positive_count + i;
    rows->refs[i] = touched[place] ? negatives[i] : kNoRowRef;
    rows->ref_terms[i] = {place, 1};
  }
  rows->SetPositives(positives, positive_terms);
}

}  // namespace carls
