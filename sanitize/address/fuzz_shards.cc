#include <deque>
#include <numeric>
#include <string>
#include <vector>

#include "kernels/base/memory.h"
#include "kernels/base/status.h"
#include "kernels/base/threads.h"
#include "kernels/client/client.h"
#include "kernels/format/saved_tables.h"
#include "kernels/loss/example_loss.h"
#include "kernels/loss/losses.h"
#include "kernels/model/draw.h"
#include "kernels/model/keys.h"
#include "kernels/model/options.h"
#include "kernels/model/positives.h"
#include "kernels/shards/best.h"
#include "kernels/shards/choice.h"
#include "kernels/shards/fetched_loss.h"
#include "kernels/shards/pair_scores.h"
#include "kernels/shards/score_loss.h"
#include "kernels/store/calls.h"
#include "kernels/store/local_store.h"
#include "sanitize/address/aftermath.h"
#include "sanitize/address/fuzzers.h"
#include "sanitize/address/mutate_bytes.h"
#include "sanitize/address/mutate_file.h"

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

  absl::Status Restore(const std::string& save) {
    for (Client& table : tables)
      CARLS_RETURN_IF_ERROR(table.Restore(StringSource(save), true, {}));
    return absl::OkStatus();
  }

  // With `dice`, the index or one shard is damaged under good checksums.
  std::string Save(Dice* dice = nullptr) {
    const size_t damaged = dice ? dice->Below(2 * tables.size()) : SIZE_MAX;
    ShardIndex index;
    std::string start, shards;
    for (Client& table : tables) {
      std::string save = ValueOf(SaveToString(table, {}));
      if (index.entries.size() == damaged) save = MutateRecords(save, *dice);
      index.entries.push_back({save.size(), ""});
      shards += save;
    }
    ExpectOk(WriteIndex(index, [&](absl::string_view bytes) {
      start.append(bytes);
      return absl::OkStatus();
    }));
    return (dice && damaged >= tables.size() ? MutateRecordBytes(start, *dice)
                                             : start) +
           shards;
  }

  std::deque<Client> tables;
  std::vector<LocalStore*> stores;
};

auto Into(Buffer<char>& bytes) {
  return [&bytes](size_t size) -> absl::StatusOr<char*> {
    return (bytes = Buffer<char>(size)).data();
  };
}

std::vector<float> Floats(size_t count, Dice& dice) {
  std::vector<float> values(count);
  for (float& value : values) value = dice.Signed();
  return values;
}

void TrainOnFetchedRows(const TableOptions& options, Sample sample,
                        Examples examples, const Positives& positives,
                        const DrawRequest& request, Dice& dice) {
  std::vector<float> listed =
      Floats(examples.positives.keys.size() * options.dim, dice);
  std::vector<float> negatives =
      Floats(sample.negatives.size() * options.dim, dice);
  std::vector<float> counts(positives.examples()),
      to_inputs(examples.inputs.size());
  float loss, to_offset, to_temperature;
  Buffer<char> memo;
  ExpectOk(LossOfFetchedRows(std::move(sample), positives, options.dim, listed,
                             negatives,
                             {examples,
                              request,
                              {},
                              Reduction::kMean,
                              {{&loss, 1}, absl::MakeSpan(counts)},
                              Into(memo)},
                             {}));
  ExpectOk(FetchedRowsGradient(options,
                               {{memo.data(), memo.size()},
                                examples.inputs,
                                {1.0f},
                                absl::MakeSpan(to_inputs),
                                to_temperature,
                                nullptr},
                               to_offset, absl::MakeSpan(listed),
                               absl::MakeSpan(negatives), {}));
}

void TrainOnScores(size_t dim, const Sample& sample, Examples examples,
                   const Positives& positives, Dice& dice) {
  std::vector<int32_t> owners, places;
  for (size_t slot = 0; slot < sample.slots.size(); ++slot) {
    if (sample.slots[slot] == Sample::kVoid) continue;
    owners.push_back(slot / sample.width);
    places.push_back(sample.slots[slot]);
  }
  const std::vector<float> rows = Floats(sample.negatives.size() * dim, dice);
  const Pairs pairs = {dim,    examples.inputs, rows,
                       owners, places,          examples.similarity};
  ExpectOk(pairs.Check());
  std::vector<float> scores(places.size()), to_inputs(examples.inputs.size()),
      to_rows(rows.size());
  ScorePairs(pairs, absl::MakeSpan(scores), {});
  PairGradients(pairs, scores, absl::MakeSpan(to_inputs),
                absl::MakeSpan(to_rows), {});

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
      Reduction::kNone, {absl::MakeSpan(losses), absl::MakeSpan(counts)});
}

// Draws across the shards, at times from a damaged offer, and trains on that.
void DrawAndTrain(ShardedTable& table, User& user, size_t sampler, Dice& dice) {
  const TableOptions& options = table.tables[0].options();
  const User::Lists lists = user.SomeLists(dice.Below(6));
  const Positives positives(lists.lists(), options.padding_key);
  const std::vector<float> inputs =
      Floats(positives.examples() * options.dim, dice);
  const Examples examples = {lists.lists(), inputs, {dice.OneIn(2), 0.5}};
  const DrawRequest request = user.SomeDraw(sampler, dice.OneIn(2));
  const size_t damaged = dice.Below(2 * table.stores.size());
  std::deque<Buffer<char>> offers;
  std::vector<absl::string_view> views;
  for (LocalStore* store : table.stores) {
    store->SumOverOthers({&positives, inputs, dice.OneIn(2)}, {});
    Buffer<char>& offer = offers.emplace_back();
    ExpectOk(store->DrawWithTimes(request, positives, Into(offer), {}));
    if (views.size() == damaged) {
      std::string bytes(offer.begin(), offer.end());
      MutateBytes(bytes, dice);
      offer = Buffer<char>::CopyOf(bytes);
    }
    views.emplace_back(offer.data(), offer.size());
  }
  absl::StatusOr<Sample> sample =
      Choose(views, options.key_type, request, positives);
  if (damaged < views.size() && !sample.ok())
    return ExpectOkOrRefusal(sample.status());
  if (request.sampler.shared)
    return TrainOnFetchedRows(options, ValueOf(std::move(sample)), examples,
                              positives, request, dice);
  TrainOnScores(options.dim, ValueOf(std::move(sample)), examples, positives,
                dice);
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
    ExpectOk(table.stores[shard]->Run(
        calls::Search{
            {inputs,
             k,
             false,
             {{}, starts},
             std::nullopt,
             1.0f,
             {&ranks[shard * each], each},
             absl::MakeSpan(totals)},
            [&](size_t place, Key key) { keys[shard * each + place] = key; },
            absl::MakeSpan(scores)},
        {}));
  }
  std::vector<int64_t> places(each);
  MergeBest(options, std::vector<Key>(keys.begin(), keys.end()), ranks, k,
            absl::MakeSpan(places), {});
}

// What mirrored workers send each other.
void ExchangeGradients(Client& table, User& user, Dice& dice) {
  ExpectOk(user.TrainLoss());
  std::string taken = table.TakeOwn(1);
  taken += table.TakeOwn(2);
  ExpectOk(table.QueueJoint(taken, {}));
  for (int i = 0; i < 20; ++i) {
    std::string damaged = taken;
    MutateBytes(damaged, dice);
    ExpectOkOrRefusal(table.QueueJoint(damaged, {}));
    ExpectOkOrRefusal(table.ApplyWaiting(1, {}));
  }
}

}  // namespace

void FuzzShards(Round& round) {
  Dice& dice = round.dice;
  const Workload workload = ChooseWorkload(round, Size::kTiny);
  const Threads one_thread;
  Client whole = LocalTable(workload.options, false);
  User user(whole, workload, dice.Fork(), one_thread);
  for (User::Action action :
       {&User::Fill, &User::TrainLookup, &User::TakeStep, &User::TrainLoss})
    ExpectOk((user.*action)());

  ShardedTable table(workload.options, 2 + dice.Below(3));
  ExpectOk(table.Restore(ValueOf(SaveToString(whole, {}))));
  for (size_t i = 0; i < 5 * User::kSamplers; ++i, ++round.tally["draws"])
    DrawAndTrain(table, user, i, dice);
  SearchAndMerge(table, dice);
  ExpectOk(whole.Restore(StringSource(table.Save()), true, {}));
  ExchangeGradients(whole, user, dice);

  // A save with a sketch is slow.
  for (int i = workload.options.min_count == 1 ? 60 : 2; i > 0;
       --i, ++round.tally["saves"]) {
    ShardedTable other(workload.options, 1 + dice.Below(3));
    const absl::Status status = other.Restore(table.Save(&dice));
    ExpectOkOrRefusal(status);
    if (status.ok()) UseBriefly(other.tables[0], workload, 2, dice);
    round.tally["saves loaded"] += status.ok();
  }
}

}  // namespace carls::sanitize
