#include "kernels/service/messages.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/limits.h"
#include "kernels/config/config.h"

namespace carls {

namespace {

static_assert(sizeof(Term) == 8 && sizeof(RowRef) == 16,
              "They are sent as they lie in memory.");

void CheckPlaces(const BytesField& field, absl::Span<const int32_t> places,
                 int64_t count) {
  for (int32_t place : places) {
    if (place < Sample::kVoid || place >= count)
      CheckRange(absl::StrCat("One of ", field.name), place, Sample::kVoid,
                 count - 1);
  }
}

// A filter that is always one list travels without starts.
void CarryOneList(Codec& codec, std::optional<KeyLists>& list,
                  std::optional<pb::Keys>& field) {
  if (!list && !field) return;
  codec.KeyArray(field ? *field : field.emplace(),
                 (list ? *list : list.emplace()).keys);
  if (!codec.reading()) return;
  auto& starts = codec.Keep<std::vector<int64_t>>(2);
  starts[1] = list->keys.size();
  list->starts = starts;
}

void Carry(Codec& codec, SearchRequest& search, pb::SearchOptions& options,
           size_t queries) {
  if (codec.writing()) options.recall = search.recall;
  search.recall = options.recall.value_or(1);
  codec.Value(options.popular, search.popular);
  options.ForFields(options, [&](int number, auto& field) {
    if constexpr (std::is_same_v<decltype(field), std::optional<pb::Keys>&>) {
      for (const FilterKind& kind : kFilterKinds) {
        if (kind.field != number) continue;
        std::optional<KeyLists>& lists = search.filters.*kind.lists;
        if (kind.holds == FilterKind::kKeyList) {
          CarryOneList(codec, lists, field);
        } else {
          codec.Lists(field, lists, queries,
                      kind.has_tags() ? KeyType::kString : Codec::Type());
        }
      }
    }
  });
  codec.KeyArray(options.own, search.own);
  codec.Value(options.reads_own, search.reads_own);
  codec.Value(options.loss_temperature, search.loss_temperature);
  if (!search.own.empty() || search.reads_own)
    CheckRange("The number of keys in own", search.own.size(), queries,
               queries);
}

void Carry(Codec& codec, const Positives*& positives, pb::Keys& field) {
  KeyLists lists;
  if (codec.writing())
    lists = {positives->keys,
             codec.Keep<std::vector<int64_t>>(positives->starts.begin(),
                                              positives->starts.end())};
  codec.Lists(field, lists);
  if (codec.reading())
    positives = &codec.Keep<Positives>(lists, codec.options.padding_key);
}

void Carry(Codec& codec, DrawRequest& request, pb::Draw& field,
           const Positives* positives) {
  Carry(codec, request.sampler, field.sampler);
  codec.Value(field.num_samples, request.num_samples);
  codec.Value(field.fill_masked, request.fill_masked);
  codec.Value(field.inference, request.inference);
  if (!codec.reading()) return;
  CheckRange("num_samples", field.num_samples, 1, kMaxCount);
  CheckSlots(*positives, request.num_samples);
}

}  // namespace

void Carry(Codec& codec, Stats& stats, pb::TableInfo& info) {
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

void Carry(Codec& codec, Sampler& sampler, pb::NegativeSamplerConfig& field) {
  if (codec.writing()) field = WriteSampler(sampler);
  if (codec.reading()) sampler = ReadSampler(field);
}

void Carry(Codec& codec, Batch& batch, pb::LossRequest& request) {
  Carry(codec, batch.positives, request.positives);
  codec.Array(request.inputs, batch.inputs,
              {codec.width(), batch.positives->examples()});
  codec.Value(request.unit_rows, batch.unit_rows);
  batch.bias = codec.options.bias;
  if (codec.writing())
    request.hard_counts.bytes = CopyOf(batch.positives->hard_counts);
  if (!codec.reading() || request.hard_counts.bytes.empty()) return;
  Positives& marked = codec.Keep<Positives>(*batch.positives);
  codec.Array(request.hard_counts, marked.hard_counts, {1, marked.examples()});
  for (size_t i = 0; i < marked.hard_counts.size(); ++i)
    CheckRange("One of hard_counts", marked.hard_counts[i], 0,
               std::max<size_t>(marked.count(i), 1) - 1);
  batch.positives = &marked;
}

void Carry(Codec& codec, calls::PerExampleLoss& call,
           pb::LossRequest& request) {
  Carry(codec, call.batch, request);
  Carry(codec, call.request, request.draw, call.batch.positives);
  Objective& objective = call.objective;
  codec.Choice(request.sigmoid, objective.kind, Objective::Kind::kSigmoid,
               Objective::Kind::kSoftmax);
  codec.Value(request.correct, objective.correct);
  codec.Value(request.offset, objective.offset);
  codec.Value(request.divide_labels, objective.divide_labels);
  Check(objective);
  if (call.request.sampler.shared)
    Refuse("The sampler is shared, but must be per example.");
  if (codec.reading() && objective.kind == Objective::Kind::kSigmoid &&
      call.batch.positives->hard_total() > 0)
    Refuse("The sigmoid loss takes no hard_counts.");
}

void Carry(Codec& codec, SearchRequest& search, pb::SearchRequest& request) {
  codec.Value(request.k, search.k);
  CheckRange("k", request.k, 1, kMaxCount);
  CarrySimilarity(codec, search.cosine, request);
  codec.Value(request.temperature, search.temperature);
  codec.Array(request.queries, search.queries, {codec.dim()});
  const size_t count = search.queries.size() / codec.dim();
  std::optional<KeyLists>& exclude = search.filters.exclude;
  if (!exclude) exclude = {{}, codec.Keep<std::vector<int64_t>>(count + 1)};
  if (codec.writing()) request.exclude.emplace();
  if (request.exclude) codec.Lists(*request.exclude, *exclude);
  CheckRange("The number of lists in exclude", exclude->size(), count, count);
  CarryOneList(codec, search.filters.allow, request.allow);
  if (codec.writing() && !search.temperature) request.options.emplace();
  if (request.options) Carry(codec, search, *request.options, count);
  if (search.temperature && (request.allow || request.options))
    Refuse("A search with a temperature takes no allow, and no options.");
}

void Carry(Codec& codec, calls::Assign& call, pb::AssignRequest& request) {
  Assignment& assignment = call.assignment;
  codec.KeyArray(request.keys, assignment.keys);
  const size_t count = assignment.keys.size();
  codec.Value(request.biased, assignment.biased);
  assignment.biased &= codec.options.bias;
  codec.Array(request.values, assignment.values,
              {codec.width(assignment.biased), count});
  codec.Array(request.counts, assignment.counts,
              {1, request.counts.bytes.empty() ? 0 : count});
  if (count > 0) codec.Array(request.slots, assignment.state, {count});
  codec.Value(request.first_slot, assignment.first_state);
}

void Carry(Codec& codec, calls::DrawSample& call, pb::DrawRequest& request) {
  Carry(codec, call.positives, request.positives);
  Carry(codec, call.request, request.draw, call.positives);
  codec.Value(request.with_keys, call.contents.keys);
  codec.Choice(request.without_values, call.contents.values, false, true);
}

void Carry(Codec& codec, calls::DrawSample& call, pb::Sample& reply) {
  Sample& sample = call.sample;
  sample.width = call.request.Width(*call.positives);
  const size_t own = call.positives->keys.size();
  const size_t slots = call.request.Lists(*call.positives) * sample.width;
  codec.Reserve(8.0 * slots + 4.0 * own * codec.width());
  codec.Value(reply.last_removal, codec.last_removal);
  codec.Value(reply.table_size, sample.table_size);
  codec.Array(reply.negatives, sample.negatives);
  const size_t drawn = sample.negatives.size();
  codec.KeyArray(reply.keys, sample.keys, call.contents.keys ? drawn : 0);
  codec.Array(reply.values, sample.values,
              {codec.width(), call.contents.values ? own + drawn : 0});
  codec.Array(reply.slots, sample.slots, {1, slots});
  codec.Array(reply.log_counts, sample.log_counts, {1, slots});
  codec.Array(reply.positive_places, sample.positive_places, {1, own});
  codec.Array(reply.positive_log_counts, sample.positive_log_counts, {1, own});
  CheckPlaces(reply.slots, sample.slots, drawn);
  CheckPlaces(reply.positive_places, sample.positive_places, drawn);
}

void Carry(Codec& codec, calls::CopyRows& call, pb::Sample& reply) {
  AllRows& all = call.all;
  codec.Value(reply.last_removal, codec.last_removal);
  codec.Array(reply.negatives, all.refs);
  codec.Array(reply.values, all.values,
              {codec.width(), call.keys.size() + all.refs.size()});
  codec.Array(reply.positive_places, all.places, {1, call.keys.size()});
  CheckPlaces(reply.positive_places, all.places, all.refs.size());
}

void Carry(Codec& codec, Gradient& gradient, pb::ApplyRequest& request) {
  codec.Value(request.counted, gradient.counted);
  codec.Value(request.cosine, gradient.cosine);
  codec.Value(request.temperature, gradient.temperature);
  if (codec.writing()) request.last_removal = gradient.origin.last_removal;
  gradient.origin.last_removal = request.last_removal.value_or(INT64_MAX);
  codec.Array(request.vectors, gradient.vectors, {codec.width()});
  codec.KeyArray(request.keys, gradient.keys);
  codec.Array(request.key_terms, gradient.key_terms,
              {1, gradient.keys.keys().size()});
  codec.Array(request.references, gradient.refs);
  codec.Array(request.reference_terms, gradient.ref_terms,
              {1, gradient.refs.size()});
}

void Carry(Codec& codec, StepReport& report, pb::ApplyReply& reply) {
  codec.Array(reply.values, report.values, {codec.dim()});
  codec.Array(reply.gradients, report.gradients, {codec.dim()});
  codec.Array(reply.updates, report.updates, {codec.dim()});
}

void Carry(Codec& codec, calls::Save& call, pb::SaveRequest& request) {
  ClientState& client = call.client;
  codec.Choice(request.manual, client.auto_apply, false, true);
  if (codec.writing()) request.waiting.bytes = CopyOf(client.waiting);
  if (codec.reading()) client.waiting = std::string(request.waiting.bytes);
  codec.Array(request.last_removals, client.last_removals);
  codec.Value(request.mark, call.succession.mark);
  codec.Value(request.since, call.succession.since);
  codec.Value(request.spent, call.succession.spent);
  codec.Choice(request.without_optimizer_state, call.succession.optimizer_state,
               false, true);
}

}  // namespace carls
