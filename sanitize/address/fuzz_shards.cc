#include <deque>
#include <numeric>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "kernels/base/memory.h"
#include "kernels/base/threads.h"
#include "kernels/client/client.h"
#include "kernels/format/saved_tables.h"
#include "kernels/loss/example_loss.h"
#include "kernels/loss/loss_gradient.h"
#include "kernels/loss/losses.h"
#include "kernels/loss/shared_loss.h"
#include "kernels/model/draw.h"
#include "kernels/model/keys.h"
#include "kernels/model/options.h"
#include "kernels/model/positives.h"
#include "kernels/shards/choice.h"
#include "kernels/shards/scores.h"
#include "kernels/store/calls.h"
#include "kernels/store/local_store.h"
#include "sanitize/address/aftermath.h"
#include "sanitize/address/fuzzers.h"

namespace carls::sanitize {
namespace {

// Joins shards as carls_ops/_sharded does.
class ShardedTable {
 public:
  ShardedTable(const TableOptions& whole, int64_t count) {
    for (int64_t index = 0; index < count; ++index) {
      TableOptions options = whole;
      options.shard = {index, count};
      auto store = std::make_unique<LocalStore>(options);
      stores.push_back(store.get());
      tables.emplace_back(options, std::move(store), false);
    }
  }

  void Restore(const std::string& save) {
    for (Client& table : tables) table.Restore(StringSource(save), true, {});
  }

  // The index, and then each shard's file.
  std::vector<std::string> Save() {
    std::vector<std::string> files(1);
    ShardIndex index;
    for (Client& table : tables) {
      files.push_back(SaveToString(table, {}));
      index.entries.push_back({files.back().size(), ""});
    }
    WriteIndex(index, [&](absl::string_view bytes) { files[0].append(bytes); });
    return files;
  }

  std::deque<Client> tables;
  std::vector<LocalStore*> stores;
};

auto Into(Buffer<char>& bytes) {
  return [&bytes](size_t size) -> char* {
    return (bytes = Buffer<char>(size)).data();
  };
}

std::vector<float> Floats(size_t count, Dice& dice) {
  std::vector<float> values(count);
  for (float& value : values) value = dice.Signed();
  return values;
}

void TrainOnFetchedRows(const TableOptions& options, Sample sample,
                        const Examples& examples, const DrawRequest& request,
                        Dice& dice) {
  const auto& [positives, inputs] = examples;
  sample.values = Buffer<float>::CopyOf(Floats(
      (positives.keys.size() + sample.negatives.size()) * options.dim, dice));
  std::vector<float> counts(positives.examples()),
      to_inputs(inputs.given.size()),
      to_listed(positives.lists.keys.size() * options.dim),
      to_negatives(sample.negatives.size() * options.dim);
  float loss, to_temperature;
  Buffer<char> memo;
  SharedLoss(sample, {},
             {examples,
              {Reduction::kMean, {&loss, 1}, absl::MakeSpan(counts)},
              Into(memo)},
             request, {}, {});
  FetchedRowsGradient(options,
                      {{memo.data(), memo.size()},
                       inputs.given,
                       {1.0f},
                       absl::MakeSpan(to_inputs),
                       to_temperature,
                       nullptr},
                      absl::MakeSpan(to_listed), absl::MakeSpan(to_negatives),
                      {});
}

void TrainOnScores(size_t dim, const Sample& sample, Examples examples,
                   Dice& dice) {
  const Positives& positives = examples.positives;
  std::vector<int32_t> owners, places;
  for (size_t slot = 0; slot < sample.slots.size(); ++slot) {
    if (sample.slots[slot] == Sample::kVoid) continue;
    owners.push_back(slot / sample.width);
    places.push_back(sample.slots[slot]);
  }
  const std::vector<float> rows = Floats(sample.negatives.size() * dim, dice);
  const Pairs pairs = {std::move(examples.inputs), rows, owners, places};
  pairs.Check();
  std::vector<float> scores(places.size()),
      to_inputs(pairs.inputs.given.size()), to_rows(rows.size());
  ScorePairs(pairs, absl::MakeSpan(scores), {});
  PairGradients(pairs, scores,
                {absl::MakeSpan(to_inputs), absl::MakeSpan(to_rows)}, {});

  std::vector<float> own = Floats(positives.keys.size(), dice),
                     others = Floats(sample.slots.size(), dice);
  std::vector<float> offsets(positives.examples()), losses(offsets),
      counts(offsets);
  LossOfScores(
      {absl::MakeSpan(own), sample.positive_log_counts.span(),
       absl::MakeSpan(others), sample.log_counts.span(),
       absl::MakeSpan(offsets)},
      positives,
      ExampleLoss({}, Redraws::kPerExample, sample.width, sample.table_size),
      {Reduction::kNone, absl::MakeSpan(losses), absl::MakeSpan(counts)});
}

// Draws across the shards, and trains on that. `input` is the first offer.
void DrawAndTrain(ShardedTable& table, User& user, Input& input, Dice& dice) {
  const TableOptions& options = table.tables[0].options();
  const User::Lists lists = user.SomeLists(dice.Below(6));
  const Positives positives(lists.lists(), options.padding_key);
  const std::vector<float> inputs =
      Floats(positives.examples() * options.dim, dice);
  const size_t dim = options.dim;
  Examples examples = {positives, {inputs, dim, {dice.OneIn(2), 0.5}, {}}};
  const DrawRequest request = user.SomeDraw(input.variant(), dice.OneIn(2));
  std::deque<Buffer<char>> offers;
  std::vector<absl::string_view> views;
  for (LocalStore* store : table.stores) {
    store->SumOverOthers({&positives, inputs, dice.OneIn(2)}, {});
    Buffer<char>& offer = offers.emplace_back();
    store->DrawWithTimes(request, positives, Into(offer), {});
    if (views.empty())
      offer = Buffer<char>::CopyOf(input.BytesFor(
          [&] { return std::string(offer.begin(), offer.end()); }));
    views.emplace_back(offer.data(), offer.size());
  }
  Sample sample;
  if (!input.Accepts(STATUS_OF(
          sample = Choose(views, options.key_type, request, positives))))
    return;
  if (request.sampler.shared)
    return TrainOnFetchedRows(options, std::move(sample), examples, request,
                              dice);
  TrainOnScores(dim, sample, std::move(examples), dice);
}

void SearchAndMerge(ShardedTable& table, Dice& dice) {
  const TableOptions& options = table.tables[0].options();
  const size_t queries = 3, k = 1 + dice.Below(30), each = queries * k;
  const std::vector<float> inputs = Floats(queries * options.dim, dice);
  const std::vector<int64_t> starts(queries + 1);
  std::vector<std::string> keys(table.stores.size() * each);
  std::vector<double> ranks(keys.size()), totals(queries);
  std::vector<float> scores(each);
  for (size_t shard = 0; shard < table.stores.size(); ++shard) {
    table.stores[shard]->Run(calls::Search{{inputs,
                                            k,
                                            false,
                                            {KeyLists{{}, starts}},
                                            1.0f,
                                            {&ranks[shard * each], each},
                                            absl::MakeSpan(totals)},
                                           [&](size_t place, Key key) {
                                             keys[shard * each + place] = key;
                                           },
                                           absl::MakeSpan(scores)},
                             {});
  }
  std::vector<int64_t> places(each);
  MergeBest(options, std::vector<Key>(keys.begin(), keys.end()), ranks, k,
            absl::MakeSpan(places), {});
}

// One table that has been trained, and the same in shards.
struct Trained {
  explicit Trained(Round& round)
      : workload(ChooseWorkload(round, Size::kTiny)),
        whole(LocalTable(workload.options, false)),
        user(whole, workload, round.dice.Fork(), one_thread),
        sharded(workload.options, 2 + round.dice.Below(3)) {
    for (User::Action action :
         {&User::Fill, &User::TrainLookup, &User::TakeStep, &User::TrainLoss})
      (user.*action)();
    sharded.Restore(SaveToString(whole, {}));
  }

  const Threads one_thread;
  const Workload workload;
  Client whole;
  User user;
  ShardedTable sharded;
};

void FuzzOffer(Round& round, Input& input) {
  Trained trained(round);
  DrawAndTrain(trained.sharded, trained.user, input, round.dice);
}

void FuzzGradients(Round& round, Input& input) {
  Trained trained(round);
  Client& table = trained.whole;
  const std::string taken = table.TakeOwn(1);
  const std::string given =
      input.BytesFor([&] { return taken + table.TakeOwn(2); });
  if (input.Accepts(STATUS_OF(table.QueueJoint(given, {}))))
    input.Accepts(STATUS_OF(table.ApplyWaiting(1, {})));
}

void FuzzShardedSave(Round& round, Input& input) {
  Round again = round;
  const Workload workload = ChooseWorkload(round, Size::kTiny);
  const std::string save =
      input.FileFor([&] { return Trained(again).sharded.Save(); });
  ShardedTable table(workload.options, 1 + input.variant());
  if (input.Accepts(STATUS_OF(table.Restore(save))))
    UseBriefly(table.tables[0], workload, 2, round.dice);
}

}  // namespace

const Target kOffers = {FuzzOffer, User::kSamplers};
const Target kGradients = {FuzzGradients, 1};
const Target kShardedSaves = {FuzzShardedSave, 3};

void JoinShards(Round& round) {
  Trained trained(round);
  for (size_t i = 0; i < 5 * User::kSamplers; ++i, ++round.tally["draws"]) {
    Input valid(i, std::nullopt);
    DrawAndTrain(trained.sharded, trained.user, valid, round.dice);
  }
  SearchAndMerge(trained.sharded, round.dice);
  const StringSource save(absl::StrJoin(trained.sharded.Save(), ""));
  trained.whole.Restore(save, true, {});
}

}  // namespace carls::sanitize
