// The request and the reply of each of store/calls.h, for the client and the
// server alike. The four calls that stream have code of their own on each side.
#pragma once

#include "kernels/service/messages.h"

namespace carls {

template <class Call>
void Carry(Codec&, Call&, pb::TableRequest&) {}
template <class Call>
void Carry(Codec&, Call&, pb::Empty&) {}
template <class Call>
void Carry(Codec& codec, Call& call, pb::KeysRequest& request) {
  codec.KeyArray(request.keys, call.keys);
}

inline void Carry(Codec& codec, calls::Describe& call, pb::TableInfo& reply) {
  codec.Value(reply.last_removal, codec.last_removal);
  Carry(codec, call.stats, reply);
}

inline void Carry(Codec& codec, calls::Lookup& call,
                  pb::LookupRequest& request) {
  codec.KeyArray(request.keys, call.keys);
  codec.Array(request.references, call.refs);
  codec.Value(request.biased, call.biased);
  codec.Choice(request.initial_values, call.unknown, Unknown::kInitialValue,
               Unknown::kMean);
  codec.Choice(request.nan_if_unknown, call.unknown, Unknown::kNaN,
               call.unknown);
}

inline void Carry(Codec& codec, calls::Lookup& call, pb::Rows& reply) {
  codec.Value(reply.last_removal, codec.last_removal);
  codec.Result(
      reply.values, call.values,
      (call.keys.size() + call.refs.size()) * codec.width(call.biased));
}

inline void Carry(Codec& codec, calls::Pool& call, pb::PoolRequest& request) {
  codec.Lists(request.bags, call.bags);
  codec.Array(request.weights, call.weights,
              {1, request.weights.bytes.empty() ? 0 : call.bags.keys.size()});
  codec.Choice(request.initial_values, call.unknown, Unknown::kInitialValue,
               Unknown::kMean);
}

inline void Carry(Codec& codec, calls::Pool& call, pb::Rows& reply) {
  codec.Value(reply.last_removal, codec.last_removal);
  codec.Result(reply.values, call.sums, call.bags.size() * codec.dim());
}

inline void Carry(Codec& codec, calls::BagDots& call,
                  pb::PoolRequest& request) {
  codec.Lists(request.bags, call.bags);
  codec.Array(request.vectors, call.vectors, {codec.width(), call.bags.size()});
  codec.Choice(request.initial_values, call.unknown, Unknown::kInitialValue,
               Unknown::kMean);
}

inline void Carry(Codec& codec, calls::BagDots& call, pb::Rows& reply) {
  codec.Result(reply.values, call.products, call.bags.keys.size());
}

inline void Carry(Codec& codec, calls::Export& call,
                  pb::ExportRequest& request) {
  codec.Value(request.most, call.most);
  CheckRange("most", request.most, 0, kMaxCount);
  codec.Value(request.with_counts, call.with_counts);
  codec.Value(request.with_tags, call.with_tags);
}

inline void Carry(Codec& codec, calls::Counts& call, pb::CountsReply& reply) {
  codec.Result(reply.counts, call.counts, call.keys.size());
}

inline void Carry(Codec& codec, calls::Slots& call, pb::Rows& reply) {
  codec.Result(
      reply.values, call.state,
      call.keys.size() * codec.options.optimizer.StateFloats(codec.dim()));
}

inline void Carry(Codec& codec, calls::Search& call,
                  pb::SearchRequest& request) {
  Carry(codec, call.request, request);
}

inline void Carry(Codec& codec, calls::Search& call, pb::SearchReply& reply) {
  const size_t places = call.request.query_count() * call.request.k;
  codec.Result(reply.scores, call.scores, places);
  codec.ResultKeys(reply.keys, call.keys, places);
}

inline void Carry(Codec& codec, calls::Score& call, pb::ScoreRequest& request) {
  codec.Lists(request.keys, call.keys);
  codec.Array(request.queries, call.queries, {codec.dim(), call.keys.size()});
  CarrySimilarity(codec, call.cosine, request);
}

inline void Carry(Codec& codec, calls::Score& call, pb::ScoreReply& reply) {
  codec.Result(reply.scores, call.scores, call.keys.keys.size());
}

inline void Carry(Codec& codec, calls::BuildIndex& call,
                  pb::BuildIndexRequest& request) {
  CarrySimilarity(codec, call.cosine, request);
}

inline void Carry(Codec& codec, calls::MostCommon& call,
                  pb::MostCommonRequest& request) {
  codec.Value(request.n, call.n);
  CheckRange("n", request.n, 1, kMaxCount);
}

inline void Carry(Codec& codec, calls::MostCommon& call,
                  pb::MostCommonReply& reply) {
  codec.Result(reply.counts, call.counts, call.n);
  codec.ResultKeys(reply.keys, call.keys, call.n);
}

inline void Carry(Codec& codec, calls::ListTags& call, pb::TagsReply& reply) {
  codec.KeyArray(reply.tags, call.tags, std::nullopt, KeyType::kString);
  codec.Array(reply.tags.starts, call.starts, {1, call.keys.size() + 1});
  if (codec.reading() && !AreRowSplits(call.starts, call.tags.keys().size()))
    Refuse("The field starts does not fit the tags.");
}

inline void Carry(Codec& codec, calls::Tag& call, pb::TagRequest& request) {
  codec.KeyArray(request.keys, call.keys);
  std::optional<KeyLists> tags = call.tags;
  codec.Lists(request.tags, tags, call.keys.size(), KeyType::kString);
  call.tags = *tags;
}

inline void Carry(Codec& codec, calls::Tag& call, pb::TagReply& reply) {
  codec.Value(reply.skipped, call.skipped);
}

inline void Carry(Codec& codec, calls::Untag& call, pb::TagRequest& request) {
  codec.KeyArray(request.keys, call.keys);
  codec.Lists(request.tags, call.tags, call.keys.size(), KeyType::kString);
}

inline void Carry(Codec& codec, calls::SetLearningRate& call,
                  pb::LearningRateRequest& request) {
  codec.Value(request.learning_rate, call.rate);
}

inline void Carry(Codec& codec, calls::LastSeen& call, pb::CountsReply& reply) {
  codec.Result(reply.counts, call.times, call.keys.size());
}

inline void Carry(Codec& codec, calls::SetClock& call,
                  pb::ClockRequest& request) {
  codec.Value(request.clock, call.clock);
}

inline void Carry(Codec& codec, calls::Prune& call, pb::PruneRequest& request) {
  codec.Value(request.seen_before, call.seen_before);
  codec.Value(request.min_count, call.min_count);
}

inline void Carry(Codec& codec, calls::Prune& call, pb::PruneReply& reply) {
  codec.Value(reply.removed, call.removed);
}

inline void Carry(Codec& codec, calls::ScaleCounts& call,
                  pb::ScaleRequest& request) {
  absl::Span<const double> factor(&call.factor, 1);
  codec.Array(request.factor, factor, {1, 1});
  if (codec.reading()) call.factor = factor[0];
}

// All but the bytes and their name.
inline void Carry(Codec& codec, calls::Restore& call,
                  pb::RestoreRequest& request) {
  codec.Value(request.optimizer_state, call.optimizer_state);
  std::vector<Key> own_names;
  std::vector<uint64_t> sizes;
  for (const auto& [name, size] : call.links) {
    own_names.push_back(name);
    sizes.push_back(size);
  }
  Keys names = own_names;
  codec.KeyArray(request.file_names, names, KeyType::kString);
  codec.Array(request.file_sizes, sizes, {1, names.size()});
  for (size_t i = 0; codec.reading() && i < names.size(); ++i)
    call.links.push_back({std::string(names[i]), sizes[i]});
}

inline void Carry(Codec& codec, calls::Weigh& call, pb::WeighRequest& request) {
  codec.KeyArray(request.keys, call.keys);
  Carry(codec, call.sampler, request.sampler);
}

inline void Carry(Codec& codec, calls::Weigh& call, pb::WeighReply& reply) {
  codec.Result(reply.weights, call.weights, call.keys.size());
  absl::Span<const double> total(&call.total, 1);
  codec.Array(reply.total, total, {1, 1});
  if (codec.reading()) call.total = total[0];
}

inline void Carry(Codec& codec, calls::PerExampleLoss& call,
                  pb::LossReply& reply) {
  LossParts& parts = call.parts;
  const size_t count = call.batch.positives->unmasked.size();
  const size_t own = call.batch.positives->keys.size();
  const size_t slots = count * (parts.stride = call.request.num_samples);
  const bool cosine = call.batch.unit_rows;
  // The draw has slots for the masked examples too.
  codec.Reserve(8.0 * (call.batch.positives->examples() - count) *
                parts.stride);
  codec.Value(reply.last_removal, codec.last_removal);
  codec.Result(reply.negatives, parts.negatives, slots);
  codec.Result(reply.losses, parts.losses, count);
  codec.Result(reply.input_gradients, parts.input_gradients,
               count * codec.width());
  codec.Result(reply.offset_gradients, parts.offset_gradients, count);
  codec.Result(reply.positive_coefficients, parts.positive_coefficients, own);
  codec.Result(reply.negative_coefficients, parts.negative_coefficients, slots);
  codec.Result(reply.positive_values, parts.positive_values,
               cosine * own * codec.width());
  codec.Result(reply.own_coefficients, parts.own_coefficients,
               cosine * (1 + codec.options.bias) * slots);
}

inline void Carry(Codec& codec, calls::ExactLoss& call,
                  pb::LossRequest& request) {
  Carry(codec, call.batch, request);
}

inline void Carry(Codec& codec, calls::ExactLoss& call, pb::LossReply& reply) {
  codec.Result(reply.losses, call.losses,
               call.batch.positives->unmasked.size());
}

}  // namespace carls
