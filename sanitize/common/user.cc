#include "sanitize/common/user.h"

#include <utility>

#include "kernels/base/limits.h"
#include "kernels/base/memory.h"
#include "kernels/client/forward.h"
#include "kernels/client/pass_end.h"
#include "kernels/client/pooling.h"
#include "kernels/format/file_header.h"
#include "kernels/loss/logits.h"
#include "kernels/loss/loss_gradient.h"
#include "kernels/loss/losses.h"
#include "kernels/model/options.h"
#include "kernels/model/positives.h"
#include "kernels/model/search_request.h"
#include "kernels/store/calls.h"
#include "sanitize/common/expect.h"
#include "sanitize/common/saved.h"

namespace carls::sanitize {
namespace {

constexpr size_t kMostPositives = 3;

// Serves as an AllocateMemo.
class MemoBytes {
 public:
  char* operator()(size_t size) const {
    return (bytes_ = Buffer<char>(size)).data();
  }
  absl::string_view view() const { return {bytes_.data(), bytes_.size()}; }

 private:
  mutable Buffer<char> bytes_;
};

// Serves as a KeySink. It copies each key, so that the sanitizers see it read.
struct KeyPlaces {
  explicit KeyPlaces(size_t count = 0) : keys(count) {}
  void operator()(size_t place, Key key) const { keys[place] = key; }

  mutable std::vector<std::string> keys;
};

OwnedKeys Own(const std::vector<std::string>& keys) {
  return OwnedKeys(std::vector<Key>(keys.begin(), keys.end()));
}

}  // namespace

std::vector<User::Action> User::Actions() {
  std::vector<Action> plan = {
      &User::TrainLookup,    &User::TrainFeatures, &User::TrainLogits,
      &User::TakeStep,       &User::Evaluate,      &User::Search,
      &User::Search,         &User::SampleKeys,    &User::Inspect,
      &User::Export,         &User::Add,           &User::Assign,
      &User::Remove,         &User::TakeStep,      &User::SetLearningRate,
      &User::SaveAndRestore, &User::WarmStart,     &User::SampleNegatives,
      &User::Score,          &User::Tag,           &User::Untag,
      &User::Forget,         &User::Archive};
  plan.insert(plan.end(), kDraws - 1, &User::TrainLoss);
  return plan;
}

std::vector<User::Action> User::Plan() {
  std::vector<Action> plan = Actions();
  for (size_t i = 1; i < plan.size(); ++i)
    std::swap(plan[i], plan[dice_.Below(i + 1)]);
  return plan;
}

std::string User::KeyOf(size_t word) const {
  if (table_.options().key_type == KeyType::kInt64)
    return std::string(Int64Key(static_cast<int64_t>(word * word * 7919)));
  // Some fit in a row's record, and some do not.
  return std::to_string(word) + std::string(word % 23, '\xff');
}

OwnedKeys User::SomeKeys(size_t count) {
  std::vector<std::string> keys(count);
  for (std::string& key : keys) {
    key = dice_.OneIn(16) ? table_.options().padding_key
                          : KeyOf(dice_.Below(workload_.vocabulary));
  }
  return Own(keys);
}

User::Lists User::SomeLists(size_t count, size_t least) {
  std::vector<int64_t> starts(count + 1);
  for (size_t i = 0; i < count; ++i)
    starts[i + 1] = starts[i] + least + dice_.Below(kMostPositives + 1);
  return {SomeKeys(starts.back()), starts};
}

User::Lists User::SomeTags(size_t count) {
  Lists lists = SomeLists(dice_.OneIn(2) ? 1 : count);
  std::vector<std::string> tags(lists.starts.back());
  for (std::string& tag : tags) tag.assign(dice_.OneOf({0, 1, 1, 2, 40}), 't');
  return {Own(tags), lists.starts};
}

std::vector<float> User::SomeFloats(size_t count) {
  // Few draws: without optimization they would take most of the time.
  float pool[61];
  for (float& value : pool) value = dice_.Signed();
  std::vector<float> values(count);
  float* const out = values.data();
  uint64_t state = dice_.Bits();
  for (size_t i = 0; i < count; ++i, state = state * 6364136223846793005 + 1)
    out[i] = pool[(state >> 32) % 61];
  return values;
}

size_t User::UpTo(size_t most) {
  return dice_.OneIn(8) ? dice_.Below(2) : most - dice_.Below(most / 2 + 1);
}

Similarity User::SomeSimilarity() {
  return {dice_.OneIn(2), dice_.OneOf({1.0f, 0.5f})};
}

DrawRequest User::SomeDraw(size_t sampler, bool fill_masked) {
  DrawRequest request = {};
  request.sampler.distribution =
      static_cast<Sampler::Distribution>(sampler % 3);
  request.sampler.shared = sampler / 3 % 2;
  request.sampler.unique = sampler / 6 % 2;
  request.sampler.power = dice_.OneOf({0.75f, 0.75f, -kMaxPower, kMaxPower});
  request.num_samples = kMostPositives + UpTo(workload_.samples);
  request.fill_masked = fill_masked;
  request.inference = dice_.OneIn(4);
  return request;
}

void User::Queue(Gradient gradient) {
  const Ticket ticket = {static_cast<int64_t>(reinterpret_cast<intptr_t>(this))
                         << 2};
  table_.waiting().Stage(ticket, std::move(gradient), threads_);
  const Use use = {&table_, ticket,
                   dice_.OneIn(2) ? Verdict::kStep : Verdict::kWait};
  PassEnd end({&use, 1}, threads_);
  if (!end.problem().empty()) Refuse(end.problem());
  end.Train(1);
}

void User::TrainLookup() {
  const OwnedKeys keys = SomeKeys();
  std::vector<float> values(keys.keys().size() * dim_);
  const Unknown unknown = dice_.OneOf({Unknown::kInitialValue, Unknown::kMean});
  table_.Run(calls::Lookup{keys.keys(), unknown, absl::MakeSpan(values)},
             threads_);
  const MemoBytes memo;
  WriteLookupMemo(table_, keys.keys(), !dice_.OneIn(4), 0, memo);
  Gradient gradient = LookupGradient(table_.options(), memo.view(),
                                     SomeFloats(values.size()), threads_);
  Queue(std::move(gradient));
}

void User::TrainFeatures() {
  const size_t count = UpTo(workload_.examples);
  const TableOptions& options = table_.options();
  const Lists lists[] = {SomeLists(count), SomeLists(count)};
  std::vector<int64_t> integers[2];
  const auto column = [&](size_t which) -> Column {
    const auto [keys, starts] = lists[which].lists();
    if (options.key_type == KeyType::kString)
      return {options.key_type, {}, {keys.views(), keys.size()}, starts};
    integers[which].resize(keys.size());
    std::transform(keys.begin(), keys.end(), integers[which].begin(),
                   Int64Value);
    return {options.key_type, integers[which], {}, starts};
  };
  const Combiner combiner = dice_.OneOf({Combiner::kSum, Combiner::kSqrtn});
  const std::vector<float> weights = SomeFloats(lists[0].keys.keys().size());
  const Feature features[] = {
      {count, {column(0)}, "", combiner, weights},
      {count, {column(0), column(1)}, "p", Combiner::kMean, std::nullopt}};
  const size_t used = dice_.OneIn(3) ? 2 : 1;
  const Bags bags = Bags::Of({features, used}, options);
  std::vector<float> values(used * count * dim_);
  calls::Pool pool = {bags.lists(), bags.weights(), Unknown::kInitialValue,
                      absl::MakeSpan(values)};
  table_.Run(pool, threads_);
  FinishBags(bags, values.data(), dim_, {{values.data(), used * count, dim_}},
             threads_);
  const MemoBytes memo;
  WritePoolMemo({table_.NextOrigin(), pool.unknown, !dice_.OneIn(4)}, bags,
                pool.known, memo);
  const std::vector<float> upstream = SomeFloats(count * dim_);
  std::vector<float> to_weights(weights.size());
  const FeatureGradient parts[] = {
      {{upstream.data(), count, dim_}, combiner, absl::MakeSpan(to_weights)},
      {{upstream.data(), count, dim_}, Combiner::kMean, std::nullopt}};
  Gradient gradient =
      PoolGradient(table_, memo.view(), {parts, used}, threads_);
  Queue(std::move(gradient));
}

void User::TrainLoss() {
  const size_t count = UpTo(workload_.examples);
  const bool exact = dice_.OneIn(8);
  const size_t hardest = !exact && dice_.OneIn(4) ? 2 : 0;
  const Lists positives = SomeLists(count, hardest);
  const std::vector<float> inputs = SomeFloats(count * dim_);
  Objective objective;
  if (hardest == 0 && dice_.OneIn(2))
    objective.kind = Objective::Kind::kSigmoid;
  if (dice_.OneIn(2)) objective.offset = dice_.Signed();
  objective.correct = dice_.OneIn(2);
  objective.divide_labels = dice_.OneIn(2);
  const Reduction reduction =
      dice_.OneOf({Reduction::kMean, Reduction::kSum, Reduction::kNone});
  std::vector<float> loss(reduction == Reduction::kNone ? count : 1);
  std::vector<float> counts(count), input_gradients(inputs.size());
  const MemoBytes memo;
  const Positives listed(positives.lists(), table_.options().padding_key,
                         hardest);
  const Examples examples = {listed,
                             {inputs, dim_, SomeSimilarity(), threads_}};
  const LossCall call = {
      examples,
      {reduction, absl::MakeSpan(loss), absl::MakeSpan(counts)},
      memo};
  DrawRequest draw = SomeDraw(next_sampler_++, false);
  draw.num_samples += hardest;
  exact ? TrainedSoftmaxLoss(table_, call, true, threads_)
        : SampledLoss(table_, call, draw, objective, threads_);
  Gradient gradient;
  float temperature_gradient;
  SampledLossGradient(
      table_.options(),
      {memo.view(), inputs, SomeFloats(loss.size()),
       absl::MakeSpan(input_gradients), temperature_gradient, &gradient},
      threads_);
  Queue(std::move(gradient));
}

void User::TrainLogits() {
  const size_t count = UpTo(workload_.examples);
  const Lists positives = SomeLists(count);
  const std::vector<float> inputs = SomeFloats(count * dim_);
  const DrawRequest request = SomeDraw(next_sampler_++, true);
  const size_t slots = count * request.num_samples;
  std::vector<float> logits(slots), labels(slots), log_counts(slots);
  std::vector<float> mask(count), input_gradients(inputs.size());
  std::vector<float> weights(dice_.OneIn(4) ? slots * dim_ : 0);
  const KeyPlaces keys(slots);
  const MemoBytes memo;
  const Positives listed(positives.lists(), table_.options().padding_key);
  SampledLogits(
      table_, {listed, {inputs, dim_, SomeSimilarity(), threads_}}, request,
      {logits.data(), labels.data(), std::ref(keys), mask.data(),
       log_counts.data(), weights.empty() ? nullptr : weights.data(), memo},
      threads_);
  const std::vector<float> upstream = SomeFloats(slots);
  float temperature_gradient;
  Gradient gradient;
  SampledLogitsGradient(
      table_.options(),
      {memo.view(), inputs, upstream, absl::MakeSpan(input_gradients),
       temperature_gradient, &gradient},
      SomeFloats(weights.size()), threads_);
  Queue(std::move(gradient));
}

void User::TakeStep() {
  table_.WaitingNorm(threads_);
  table_.ApplyWaiting(dice_.Signed(), threads_);
  table_.TakeReport(dice_.OneIn(2), threads_);
}

void User::Evaluate() {
  const size_t count = UpTo(workload_.queries);
  const Lists positives = SomeLists(count);
  std::vector<float> losses(count), counts(count);
  const Positives listed(positives.lists(), table_.options().padding_key);
  FullSoftmaxLoss(
      table_,
      {listed, {SomeFloats(count * dim_), dim_, SomeSimilarity(), threads_}},
      {Reduction::kNone, absl::MakeSpan(losses), absl::MakeSpan(counts)},
      threads_);
}

void User::SearchAt(std::optional<float> temperature, bool roughly) {
  const size_t count = UpTo(workload_.queries);
  std::vector<float> queries = SomeFloats(count * dim_);
  const Lists exclude = SomeLists(count);
  const Lists one_list = SomeLists(1);
  SearchRequest request = {};
  request.queries = queries;
  request.k = 1 + dice_.Below(dice_.OneIn(4) ? workload_.samples * 5 : 4);
  request.cosine = dice_.OneIn(2);
  if (dice_.OneIn(3)) request.cosine.reset();
  request.filters.exclude = exclude.lists();
  request.temperature = temperature;
  const Lists among = SomeLists(dice_.OneIn(2) ? 1 : count),
              tags = SomeTags(count);
  const OwnedKeys own = SomeKeys(count);
  const auto sometimes = [&] {
    return !temperature && !roughly && dice_.OneIn(5);
  };
  if (sometimes()) request.own = own.keys();
  request.reads_own = !request.own.empty() && dice_.OneIn(2);
  for (const FilterKind& kind : kFilterKinds) {
    std::optional<KeyLists>& lists = request.filters.*kind.lists;
    if (lists || !sometimes()) continue;
    lists = kind.has_tags()                      ? tags.lists()
            : kind.holds == FilterKind::kKeyList ? one_list.lists()
                                                 : among.lists();
  }
  if ((request.popular = sometimes()) && count > 0)
    std::fill_n(queries.begin(), dim_, 0);
  if (roughly) request.k = 3;
  if (roughly || sometimes()) request.recall = 0.7;
  std::vector<float> scores(count * request.k);
  table_.Run(
      calls::Search{request, KeyPlaces(scores.size()), absl::MakeSpan(scores)},
      threads_);
}

void User::Search() { SearchAt(std::nullopt); }

void User::SearchRoughly() { SearchAt(std::nullopt, true); }

void User::Score() {
  const size_t count = UpTo(workload_.queries);
  const Lists keys = SomeLists(count);
  std::vector<float> scores(keys.starts.back());
  std::vector<int64_t> counts(1 + UpTo(workload_.samples));
  table_.Run(calls::MostCommon{counts.size(), KeyPlaces(counts.size()),
                               absl::MakeSpan(counts)},
             threads_);
  table_.Run(calls::Score{SomeFloats(count * dim_), keys.lists(),
                          dice_.OneIn(2), absl::MakeSpan(scores)},
             threads_);
}

void User::Tag() {
  const OwnedKeys keys = SomeKeys();
  table_.Run(calls::Tag{keys.keys(), SomeTags(keys.keys().size()).lists()},
             threads_);
  table_.Run(calls::ListTags{keys.keys()}, threads_);
}

void User::Untag() {
  const OwnedKeys keys = SomeKeys();
  const Lists tags = SomeTags(keys.keys().size());
  table_.Run(
      calls::Untag{keys.keys(),
                   dice_.OneIn(2) ? std::optional(tags.lists()) : std::nullopt},
      threads_);
}

void User::SampleKeys() { SearchAt(dice_.OneOf({0.01f, 1.0f})); }

void User::SampleNegatives() {
  DrawRequest request = SomeDraw(dice_.Below(kSamplers), false);
  request.sampler.shared = true;
  const int64_t starts[] = {0};
  const Positives none({{}, starts}, table_.options().padding_key);
  calls::DrawSample draw = {request, &none, {true, false}};
  table_.Run(draw, threads_);
  const Sample& sample = draw.sample;
  std::vector<Key> keys;
  for (int32_t place : sample.slots) {
    if (place != Sample::kVoid) keys.push_back(sample.keys.keys()[place]);
  }
  std::vector<double> weights(keys.size());
  table_.Run(calls::Weigh{request.sampler, keys, absl::MakeSpan(weights)},
             threads_);
}

void User::Inspect() {
  const OwnedKeys keys = SomeKeys();
  std::vector<int64_t> counts(keys.keys().size());
  std::vector<float> slots(counts.size() *
                           table_.options().optimizer.StateFloats(dim_));
  table_.Run(calls::Describe(), threads_);
  table_.Run(calls::Counts{keys.keys(), absl::MakeSpan(counts)}, threads_);
  table_.Run(calls::Slots{keys.keys(), absl::MakeSpan(slots)}, threads_);
}

void User::Export() {
  std::vector<float> values;
  KeyPlaces keys;
  table_.Run(calls::Export{[&](int64_t rows) -> float* {
                             // Only a damaged reply claims more. TensorFlow
                             // refuses what it cannot allocate, where a
                             // sanitizer would end the process.
                             if (rows < 0 || rows > 1 << 16)
                               Fail(Code::kResourceExhausted, "Too many rows.");
                             keys = KeyPlaces(rows);
                             values = std::vector<float>(rows * dim_);
                             return values.data();
                           },
                           std::ref(keys), dice_.OneIn(3) ? 5 : 0,
                           dice_.OneIn(2), dice_.OneIn(2)},
             threads_);
}

void User::Add() { table_.Run(calls::Add{SomeKeys().keys()}, threads_); }

void User::Write(Assignment assignment) {
  const std::vector<float> values = SomeFloats(assignment.keys.size() * dim_);
  assignment.values = values;
  table_.Run(calls::Assign{assignment}, threads_);
}

void User::Assign() { Write({SomeKeys().keys(), {}}); }

void User::WarmStart() {
  const OwnedKeys keys = SomeKeys();
  std::vector<int64_t> counts(keys.keys().size());
  for (int64_t& count : counts) count = dice_.Below(1000);
  const size_t all = table_.options().optimizer.StateFloats(dim_);
  const size_t first = counts.empty() || dice_.OneIn(2) ? 0 : all / 2;
  const std::vector<float> slots(counts.size() * (all - first), 0.25f);
  Write({keys.keys(), {}, counts, slots, static_cast<int64_t>(first)});
}

void User::Fill() {
  std::vector<std::string> keys(workload_.vocabulary * 3 / 4);
  for (size_t word = 0; word < keys.size(); ++word) keys[word] = KeyOf(word);
  Write({Own(keys).keys(), {}});
}

void User::Remove() {
  table_.Run(calls::Remove{SomeKeys(UpTo(workload_.keys / 2)).keys()},
             threads_);
}

void User::SetLearningRate() {
  table_.Run(calls::SetLearningRate{dice_.OneOf({0.001f, 0.01f})}, threads_);
}

void User::SaveAndRestore() {
  std::string bytes = SaveToString(table_, threads_);
  table_.Restore(StringSource(std::move(bytes)), !dice_.OneIn(4), threads_);
}

void User::Forget() {
  const OwnedKeys keys = SomeKeys();
  std::vector<int64_t> times(keys.keys().size());
  table_.Run(calls::LastSeen{keys.keys(), absl::MakeSpan(times)}, threads_);
  // Users share a clock, which none may turn back.
  if (dice_.OneIn(2)) table_.Run(calls::SetClock{kMaxClock}, threads_);
  table_.Run(calls::ScaleCounts{0.9}, threads_);
  table_.Run(calls::Prune{dice_.OneIn(4), dice_.OneIn(8)}, threads_);
}

std::string User::SaveVersion(int64_t mark, int64_t since) {
  std::string bytes;
  const auto append = [&](absl::string_view more) { bytes.append(more); };
  table_.Run(calls::Save{{}, append, {mark, since}}, threads_);
  return bytes;
}

void User::Archive() {
  std::string all;
  std::vector<calls::Restore::Link> links;
  int64_t mark = 0;
  for (Action write : {&User::Remove, &User::Tag, &User::Assign}) {
    (this->*write)();
    const int64_t since = std::exchange(mark, 1 + (dice_.Bits() >> 2));
    const std::string save = SaveVersion(mark, since);
    const FileHeader header = ReadHeader(StringSource(save));
    if (!header.base) {
      all.clear();
      links.clear();
    }
    all += save;
    links.push_back({"a version", save.size()});
  }
  table_.Run(calls::Restore{StringSource(all), true, links}, threads_);
}

}  // namespace carls::sanitize
