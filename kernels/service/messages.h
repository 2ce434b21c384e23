// How each of store/calls.h travels in service.proto.
#pragma once

#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/limits.h"
#include "kernels/config/config.h"
#include "kernels/service/codec.h"
#include "kernels/store/calls.h"

namespace carls {

static_assert(sizeof(Term) == 8 && sizeof(RowRef) == 16,
              "They are sent as they lie in memory.");

inline void Carry(Codec& codec, Stats& stats, pb::TableInfo& info) {
  codec.Value(info.rows, stats.rows);
  codec.Value(info.step, stats.step);
  codec.Value(info.seed, stats.seed);
  codec.Value(info.bytes, stats.bytes);
  codec.Value(info.learning_rate, stats.learning_rate);
  codec.Value(info.admissions, stats.admissions);
  codec.Value(info.evictions, stats.evictions);
  codec.Value(info.index_bytes, stats.index_bytes);
  codec.Value(info.search_recall, stats.search_recall);
  codec.Value(info.clock, stats.clock);
  codec.Value(info.turned_away, stats.turned_away);
  codec.Value(info.disk_error, stats.disk_error);
}

// Describes the request and the reply of each call, for the client and the
// server alike. The four calls that stream also have code of their own on each
// side.
class Wire : public Codec {
 public:
  using Codec::Codec;

  template <class Call>
  void Carry(Call&, pb::TableRequest&) {}

  template <class Call>
  void Carry(Call&, pb::Empty&) {}

  template <class Call>
  void Carry(Call& call, pb::KeysRequest& request) {
    KeyArray(request.keys, call.keys);
  }

  void Carry(calls::Describe& call, pb::TableInfo& reply) {
    Value(reply.last_removal, last_removal);
    carls::Carry(*this, call.stats, reply);
  }

  void Carry(calls::Lookup& call, pb::LookupRequest& request) {
    KeyArray(request.keys, call.keys);
    Array(request.references, call.refs);
    Value(request.biased, call.biased);
    Choice(request.initial_values, call.unknown, Unknown::kInitialValue,
           Unknown::kMean);
    Choice(request.nan_if_unknown, call.unknown, Unknown::kNaN, call.unknown);
  }

  void Carry(calls::Lookup& call, pb::Rows& reply) {
    Value(reply.last_removal, last_removal);
    Result(reply.values, call.values,
           (call.keys.size() + call.refs.size()) * width(call.biased));
  }

  void Carry(calls::Pool& call, pb::PoolRequest& request) {
    Lists(request.bags, call.bags);
    Array(request.weights, call.weights,
          {1, request.weights.bytes.empty() ? 0 : call.bags.keys.size()});
    Choice(request.initial_values, call.unknown, Unknown::kInitialValue,
           Unknown::kMean);
  }

  void Carry(calls::Pool& call, pb::Rows& reply) {
    Value(reply.last_removal, last_removal);
    Result(reply.values, call.sums, call.bags.size() * dim());
  }

  void Carry(calls::BagDots& call, pb::PoolRequest& request) {
    Lists(request.bags, call.bags);
    Array(request.vectors, call.vectors, {width(), call.bags.size()});
    Choice(request.initial_values, call.unknown, Unknown::kInitialValue,
           Unknown::kMean);
  }

  void Carry(calls::BagDots& call, pb::Rows& reply) {
    Result(reply.values, call.products, call.bags.keys.size());
  }

  void Carry(calls::Export& call, pb::ExportRequest& request) {
    Value(request.most, call.most);
    CheckRange("most", request.most, 0, kMaxCount);
    Value(request.with_counts, call.with_counts);
    Value(request.with_tags, call.with_tags);
  }

  void Carry(calls::Counts& call, pb::CountsReply& reply) {
    Result(reply.counts, call.counts, call.keys.size());
  }

  void Carry(calls::Slots& call, pb::Rows& reply) {
    Result(reply.values, call.state,
           call.keys.size() * options.optimizer.StateFloats(dim()));
  }

  void Carry(calls::Search& call, pb::SearchRequest& request) {
    SearchRequest& search = call.request;
    Value(request.k, search.k);
    CheckRange("k", request.k, 1, kMaxCount);
    CarrySimilarity(search.cosine, request);
    Value(request.temperature, search.temperature);
    Array(request.queries, search.queries, {dim()});
    const size_t count = search.queries.size() / dim();
    std::optional<KeyLists>& exclude = search.filters.exclude;
    if (!exclude) exclude = {{}, Keep<std::vector<int64_t>>(count + 1)};
    if (writing()) request.exclude.emplace();
    if (request.exclude) Lists(*request.exclude, *exclude);
    CheckRange("The number of lists in exclude", exclude->size(), count, count);
    CarryOneList(search.filters.allow, request.allow);
    if (writing() && !search.temperature) request.options.emplace();
    if (request.options) Carry(search, *request.options, count);
    if (search.temperature && (request.allow || request.options))
      Refuse("A search with a temperature takes no allow, and no options.");
  }

  void Carry(calls::Search& call, pb::SearchReply& reply) {
    const size_t places = call.request.query_count() * call.request.k;
    Result(reply.scores, call.scores, places);
    ResultKeys(reply.keys, call.keys, places);
  }

  void Carry(calls::Score& call, pb::ScoreRequest& request) {
    Lists(request.keys, call.keys);
    Array(request.queries, call.queries, {dim(), call.keys.size()});
    CarrySimilarity(call.cosine, request);
  }

  void Carry(calls::Score& call, pb::ScoreReply& reply) {
    Result(reply.scores, call.scores, call.keys.keys.size());
  }

  void Carry(calls::BuildIndex& call, pb::BuildIndexRequest& request) {
    CarrySimilarity(call.cosine, request);
  }

  void Carry(calls::MostCommon& call, pb::MostCommonRequest& request) {
    Value(request.n, call.n);
    CheckRange("n", request.n, 1, kMaxCount);
  }

  void Carry(calls::MostCommon& call, pb::MostCommonReply& reply) {
    Result(reply.counts, call.counts, call.n);
    ResultKeys(reply.keys, call.keys, call.n);
  }

  void Carry(calls::ListTags& call, pb::TagsReply& reply) {
    KeyArray(reply.tags, call.tags, std::nullopt, KeyType::kString);
    Array(reply.tags.starts, call.starts, {1, call.keys.size() + 1});
    if (reading() && !AreRowSplits(call.starts, call.tags.keys().size()))
      Refuse("The field starts does not fit the tags.");
  }

  void Carry(calls::Tag& call, pb::TagRequest& request) {
    KeyArray(request.keys, call.keys);
    std::optional<KeyLists> tags = call.tags;
    Lists(request.tags, tags, call.keys.size(), KeyType::kString);
    call.tags = *tags;
  }

  void Carry(calls::Tag& call, pb::TagReply& reply) {
    Value(reply.skipped, call.skipped);
  }

  void Carry(calls::Untag& call, pb::TagRequest& request) {
    KeyArray(request.keys, call.keys);
    Lists(request.tags, call.tags, call.keys.size(), KeyType::kString);
  }

  void Carry(calls::Assign& call, pb::AssignRequest& request) {
    Assignment& assignment = call.assignment;
    KeyArray(request.keys, assignment.keys);
    const size_t count = assignment.keys.size();
    Value(request.biased, assignment.biased);
    assignment.biased &= options.bias;
    Array(request.values, assignment.values, {width(assignment.biased), count});
    Array(request.counts, assignment.counts,
          {1, request.counts.bytes.empty() ? 0 : count});
    if (count > 0) Array(request.slots, assignment.state, {count});
    Value(request.first_slot, assignment.first_state);
  }

  // What is read has yet to pass Gradient::CheckAndMeasure.
  void Carry(Gradient& gradient, pb::ApplyRequest& request) {
    Value(request.counted, gradient.counted);
    Value(request.cosine, gradient.cosine);
    Value(request.temperature, gradient.temperature);
    if (writing()) request.last_removal = gradient.origin.last_removal;
    gradient.origin.last_removal = request.last_removal.value_or(INT64_MAX);
    Array(request.vectors, gradient.vectors, {width()});
    KeyArray(request.keys, gradient.keys);
    Array(request.key_terms, gradient.key_terms,
          {1, gradient.keys.keys().size()});
    Array(request.references, gradient.refs);
    Array(request.reference_terms, gradient.ref_terms,
          {1, gradient.refs.size()});
  }

  void Carry(StepReport& report, pb::ApplyReply& reply) {
    Array(reply.values, report.values, {dim()});
    Array(reply.gradients, report.gradients, {dim()});
    Array(reply.updates, report.updates, {dim()});
  }

  void Carry(calls::SetLearningRate& call, pb::LearningRateRequest& request) {
    Value(request.learning_rate, call.rate);
  }

  void Carry(calls::LastSeen& call, pb::CountsReply& reply) {
    Result(reply.counts, call.times, call.keys.size());
  }

  void Carry(calls::SetClock& call, pb::ClockRequest& request) {
    Value(request.clock, call.clock);
  }

  void Carry(calls::Prune& call, pb::PruneRequest& request) {
    Value(request.seen_before, call.seen_before);
    Value(request.min_count, call.min_count);
  }

  void Carry(calls::Prune& call, pb::PruneReply& reply) {
    Value(reply.removed, call.removed);
  }

  void Carry(calls::ScaleCounts& call, pb::ScaleRequest& request) {
    absl::Span<const double> factor(&call.factor, 1);
    Array(request.factor, factor, {1, 1});
    if (reading()) call.factor = factor[0];
  }

  void Carry(calls::Weigh& call, pb::WeighRequest& request) {
    KeyArray(request.keys, call.keys);
    Carry(call.sampler, request.sampler);
  }

  void Carry(calls::Weigh& call, pb::WeighReply& reply) {
    Result(reply.weights, call.weights, call.keys.size());
    absl::Span<const double> total(&call.total, 1);
    Array(reply.total, total, {1, 1});
    if (reading()) call.total = total[0];
  }

  void Carry(calls::DrawSample& call, pb::DrawRequest& request) {
    Carry(call.positives, request.positives);
    Carry(call.request, request.draw, call.positives);
    Value(request.with_keys, call.contents.keys);
    Choice(request.without_values, call.contents.values, false, true);
  }

  void Carry(calls::DrawSample& call, pb::Sample& reply) {
    Sample& sample = call.sample;
    sample.width = call.request.Width(*call.positives);
    const size_t own = call.positives->keys.size();
    const size_t slots = call.request.Lists(*call.positives) * sample.width;
    Reserve(8.0 * slots + 4.0 * own * width());
    Value(reply.last_removal, last_removal);
    Value(reply.table_size, sample.table_size);
    Array(reply.negatives, sample.negatives);
    const size_t drawn = sample.negatives.size();
    KeyArray(reply.keys, sample.keys, call.contents.keys ? drawn : 0);
    Array(reply.values, sample.values,
          {width(), call.contents.values ? own + drawn : 0});
    Array(reply.slots, sample.slots, {1, slots});
    Array(reply.log_counts, sample.log_counts, {1, slots});
    Array(reply.positive_places, sample.positive_places, {1, own});
    Array(reply.positive_log_counts, sample.positive_log_counts, {1, own});
    CheckPlaces(reply.slots, sample.slots, drawn);
    CheckPlaces(reply.positive_places, sample.positive_places, drawn);
  }

  void Carry(calls::PerExampleLoss& call, pb::LossRequest& request) {
    Carry(call.batch, request);
    Carry(call.request, request.draw, call.batch.positives);
    Objective& objective = call.objective;
    Choice(request.sigmoid, objective.kind, Objective::Kind::kSigmoid,
           Objective::Kind::kSoftmax);
    Value(request.correct, objective.correct);
    Value(request.offset, objective.offset);
    Value(request.divide_labels, objective.divide_labels);
    Check(objective);
    if (call.request.sampler.shared)
      Refuse("The sampler is shared, but must be per example.");
    if (reading() && objective.kind == Objective::Kind::kSigmoid &&
        call.batch.positives->hard_total() > 0)
      Refuse("The sigmoid loss takes no hard_counts.");
  }

  void Carry(calls::PerExampleLoss& call, pb::LossReply& reply) {
    LossParts& parts = call.parts;
    const size_t count = call.batch.positives->unmasked.size();
    const size_t own = call.batch.positives->keys.size();
    const size_t slots = count * (parts.stride = call.request.num_samples);
    const bool cosine = call.batch.unit_rows;
    // The draw has slots for the masked examples too.
    Reserve(8.0 * (call.batch.positives->examples() - count) * parts.stride);
    Value(reply.last_removal, last_removal);
    Result(reply.negatives, parts.negatives, slots);
    Result(reply.losses, parts.losses, count);
    Result(reply.input_gradients, parts.input_gradients, count * width());
    Result(reply.offset_gradients, parts.offset_gradients, count);
    Result(reply.positive_coefficients, parts.positive_coefficients, own);
    Result(reply.negative_coefficients, parts.negative_coefficients, slots);
    Result(reply.positive_values, parts.positive_values,
           cosine * own * width());
    Result(reply.own_coefficients, parts.own_coefficients,
           cosine * (1 + options.bias) * slots);
  }

  void Carry(calls::ExactLoss& call, pb::LossRequest& request) {
    Carry(call.batch, request);
  }

  void Carry(calls::ExactLoss& call, pb::LossReply& reply) {
    Result(reply.losses, call.losses, call.batch.positives->unmasked.size());
  }

  void Carry(calls::CopyRows& call, pb::Sample& reply) {
    AllRows& all = call.all;
    Value(reply.last_removal, last_removal);
    Array(reply.negatives, all.refs);
    Array(reply.values, all.values,
          {width(), call.keys.size() + all.refs.size()});
    Array(reply.positive_places, all.places, {1, call.keys.size()});
    CheckPlaces(reply.positive_places, all.places, all.refs.size());
  }

  void Carry(calls::Save& call, pb::SaveRequest& request) {
    ClientState& client = call.client;
    Choice(request.manual, client.auto_apply, false, true);
    if (writing()) request.waiting.bytes = CopyOf(client.waiting);
    if (reading()) client.waiting = std::string(request.waiting.bytes);
    Array(request.last_removals, client.last_removals);
    Value(request.mark, call.succession.mark);
    Value(request.since, call.succession.since);
    Value(request.spent, call.succession.spent);
    Choice(request.without_optimizer_state, call.succession.optimizer_state,
           false, true);
  }

  // All but the bytes and their name.
  void Carry(calls::Restore& call, pb::RestoreRequest& request) {
    Value(request.optimizer_state, call.optimizer_state);
    std::vector<Key> own_names;
    std::vector<uint64_t> sizes;
    for (const auto& [name, size] : call.links) {
      own_names.push_back(name);
      sizes.push_back(size);
    }
    Keys names = own_names;
    KeyArray(request.file_names, names, KeyType::kString);
    Array(request.file_sizes, sizes, {1, names.size()});
    for (size_t i = 0; reading() && i < names.size(); ++i)
      call.links.push_back({std::string(names[i]), sizes[i]});
  }

 private:
  static void CheckPlaces(const BytesField& field,
                          absl::Span<const int32_t> places, int64_t count) {
    for (int32_t place : places) {
      if (place < Sample::kVoid || place >= count)
        CheckRange(absl::StrCat("One of ", field.name), place, Sample::kVoid,
                   count - 1);
    }
  }

  // Of a search or a score.
  template <class Request>
  void CarrySimilarity(std::optional<bool>& cosine, Request& request) {
    bool chosen = cosine.value_or(false);
    Value(request.cosine, chosen);
    Choice(request.own_similarity, cosine, {}, std::optional(chosen));
  }

  // A filter that is always one list travels without starts.
  void CarryOneList(std::optional<KeyLists>& list,
                    std::optional<pb::Keys>& field) {
    if (!list && !field) return;
    KeyArray(field ? *field : field.emplace(),
             (list ? *list : list.emplace()).keys);
    if (!reading()) return;
    auto& starts = Keep<std::vector<int64_t>>(2);
    starts[1] = list->keys.size();
    list->starts = starts;
  }

  void Carry(SearchRequest& search, pb::SearchOptions& field, size_t queries) {
    if (writing()) field.recall = search.recall;
    search.recall = field.recall.value_or(1);
    Value(field.popular, search.popular);
    field.ForFields(field, [&](int number, auto& keys) {
      if constexpr (std::is_same_v<decltype(keys), std::optional<pb::Keys>&>) {
        for (const FilterKind& kind : kFilterKinds) {
          if (kind.field != number) continue;
          std::optional<KeyLists>& lists = search.filters.*kind.lists;
          if (kind.holds == FilterKind::kKeyList) {
            CarryOneList(lists, keys);
          } else {
            Lists(keys, lists, queries,
                  kind.has_tags() ? KeyType::kString : Type());
          }
        }
      }
    });
    KeyArray(field.own, search.own);
    Value(field.reads_own, search.reads_own);
    Value(field.loss_temperature, search.loss_temperature);
    if (!search.own.empty() || search.reads_own)
      CheckRange("The number of keys in own", search.own.size(), queries,
                 queries);
  }

  void Carry(const Positives*& positives, pb::Keys& field) {
    KeyLists lists;
    if (writing())
      lists = {positives->keys,
               Keep<std::vector<int64_t>>(positives->starts.begin(),
                                          positives->starts.end())};
    Lists(field, lists);
    if (reading()) positives = &Keep<Positives>(lists, options.padding_key);
  }

  void Carry(Sampler& sampler, pb::NegativeSamplerConfig& field) {
    if (writing()) field = WriteSampler(sampler);
    if (reading()) sampler = ReadSampler(field);
  }

  void Carry(DrawRequest& request, pb::Draw& field,
             const Positives* positives) {
    Carry(request.sampler, field.sampler);
    Value(field.num_samples, request.num_samples);
    Value(field.fill_masked, request.fill_masked);
    Value(field.inference, request.inference);
    if (!reading()) return;
    CheckRange("num_samples", field.num_samples, 1, kMaxCount);
    CheckSlots(*positives, request.num_samples);
  }

  void Carry(Batch& batch, pb::LossRequest& request) {
    Carry(batch.positives, request.positives);
    Array(request.inputs, batch.inputs, {width(), batch.positives->examples()});
    Value(request.unit_rows, batch.unit_rows);
    batch.bias = options.bias;
    if (writing())
      request.hard_counts.bytes = CopyOf(batch.positives->hard_counts);
    if (!reading() || request.hard_counts.bytes.empty()) return;
    Positives& marked = Keep<Positives>(*batch.positives);
    Array(request.hard_counts, marked.hard_counts, {1, marked.examples()});
    for (size_t i = 0; i < marked.hard_counts.size(); ++i)
      CheckRange("One of hard_counts", marked.hard_counts[i], 0,
                 std::max<size_t>(marked.count(i), 1) - 1);
    batch.positives = &marked;
  }
};

}  // namespace carls
