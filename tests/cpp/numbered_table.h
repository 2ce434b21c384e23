// A table of int64 keys, whose calls take and return vectors.
#pragma once

#include <deque>
#include <numeric>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "kernels/shards/choice.h"
#include "kernels/store/local_store.h"
#include "tests/cpp/numbers.h"
#include "tests/cpp/status_of.h"

namespace carls::test {

using Ids = std::vector<int64_t>;
using IdLists = std::vector<Ids>;
using TagLists = std::vector<std::vector<std::string>>;

inline constexpr int64_t kPadding = -1;

inline Ids Range(int64_t begin, int64_t end, int64_t step = 1) {
  Ids ids;
  for (int64_t id = begin; id < end; id += step) ids.push_back(id);
  return ids;
}

inline Ids Shuffled(Ids ids, uint64_t seed) {
  Random random(seed);
  for (size_t i = 1; i < ids.size(); ++i)
    std::swap(ids[i], ids[random.Bits() % (i + 1)]);
  return ids;
}

inline bool Has(const Ids& ids, int64_t id) {
  return std::find(ids.begin(), ids.end(), id) != ids.end();
}

// These refer to their arguments.
inline Key KeyOf(const int64_t& id) { return Int64Key(id); }
inline Key KeyOf(const std::string& tag) { return tag; }
inline std::vector<Key> KeysOf(const Ids& ids) {
  std::vector<Key> keys;
  for (const int64_t& id : ids) keys.push_back(KeyOf(id));
  return keys;
}
template <class Lists>
KeyListViews ViewsOf(const Lists& lists) {
  KeyListViews views = {{}, {0}};
  for (const auto& list : lists) {
    for (const auto& entry : list) views.keys.push_back(KeyOf(entry));
    views.starts.push_back(views.keys.size());
  }
  return views;
}

inline void ExpectOk(const absl::Status& status) {
  if (!status.ok()) ADD_FAILURE() << status;
}

// Each task gets a thread of its own, which may outlast its loop.
inline Threads SeveralThreads(size_t count) {
  return {count, [](auto task) { std::thread(task).detach(); }};
}

// For long tests. `body` must leave the instruction set as it is.
inline void InParallel(size_t count, absl::FunctionRef<void(size_t)> body) {
  SeveralThreads(std::max(std::thread::hardware_concurrency(), 1u))
      .For(count, 1, [&](size_t i, size_t) { body(i); });
}

// An AllocateMemo.
struct Memo {
  char* operator()(size_t size) const {
    return (bytes = Buffer<char>(size)).data();
  }
  absl::string_view view() const { return {bytes.data(), bytes.size()}; }

  mutable Buffer<char> bytes;
};

// As a SearchRequest.
struct Asked {
  size_t k;
  bool cosine = false;
  float recall = 1;
  std::optional<float> temperature = {};
  bool popular = false;
  std::optional<IdLists> exclude = {}, allow = {}, deny = {}, among = {};
  std::optional<TagLists> with_tags = {}, with_any_tag = {}, without_tags = {};
};

// k places for each query.
struct Found {
  Ids ids;
  Floats scores;
};

struct Contents {
  Ids ids;
  Floats values;
  Ids counts;
};

inline TableOptions NumberedOptions(size_t dim) {
  TableOptions options;
  options.dim = dim;
  options.key_type = KeyType::kInt64;
  options.padding_key = std::string(KeyOf(kPadding));
  options.seed = 1;
  options.optimizer.learning_rate = 1;
  return options;
}

// With several shards, only Assign, Draw and shard() are of use.
class NumberedTable {
 public:
  explicit NumberedTable(TableOptions options, int64_t shards = 1)
      : options_(options) {
    for (options.shard = {0, shards}; options.shard.index < shards;
         ++options.shard.index)
      stores_.emplace_back(options);
  }
  // Its keys count from 0.
  NumberedTable(size_t dim, const Floats& values, const Ids& counts = {},
                int64_t shards = 1)
      : NumberedTable(NumberedOptions(dim), shards) {
    Assign(Range(0, values.size() / dim), values, counts);
  }

  const TableOptions& options() const { return options_; }
  size_t dim() const { return options_.dim; }
  LocalStore& shard(size_t index) { return stores_[index]; }
  size_t ShardOf(int64_t id) const {
    return Shard::Of(Fingerprint(KeyOf(id)), stores_.size());
  }

  template <class Call>
  void Run(Call&& call) {
    stores_[0].Run(call, threads);
  }

  void Assign(const Ids& ids, const Floats& values, const Ids& counts = {}) {
    std::vector<Contents> parts(stores_.size());
    for (size_t i = 0; i < ids.size(); ++i) {
      Contents& part = parts[ShardOf(ids[i])];
      part.ids.push_back(ids[i]);
      part.values.insert(part.values.end(), &values[i * dim()],
                         &values[i * dim()] + dim());
      if (!counts.empty()) part.counts.push_back(counts[i]);
    }
    for (size_t s = 0; s < parts.size(); ++s) {
      const auto& [own, rows, own_counts] = parts[s];
      stores_[s].Run(calls::Assign{{KeysOf(own), rows, own_counts}}, threads);
    }
  }
  void Add(const Ids& ids) { Run(calls::Add{KeysOf(ids)}); }
  void Remove(const Ids& ids) { Run(calls::Remove{KeysOf(ids)}); }
  void Tag(const Ids& ids, const std::string& tag) {
    Run(calls::Tag{KeysOf(ids), ViewsOf(TagLists{{tag}}).lists()});
  }

  void Apply(Gradient gradient) {
    gradient.Measure(threads);
    Run(calls::Apply{{&gradient, 1}});
  }
  // One step, which counts each key and has a row of `gradients` for it.
  void Train(const Ids& ids, const Floats& gradients) {
    Gradient gradient;
    gradient.vectors = Buffer<float>::CopyOf(gradients);
    gradient.keys = OwnedKeys(KeysOf(ids));
    for (size_t i = 0; i < ids.size(); ++i)
      gradient.key_terms.push_back({static_cast<int32_t>(i), 1});
    Apply(std::move(gradient));
  }

  Floats Lookup(const Ids& ids, Unknown unknown = Unknown::kInitialValue) {
    Floats values(ids.size() * dim());
    Run(calls::Lookup{KeysOf(ids), unknown, absl::MakeSpan(values)});
    return values;
  }
  Stats Describe() {
    calls::Describe call;
    Run(call);
    return call.stats;
  }
  Contents Export() {
    Contents all;
    calls::Export call = {
        [&](int64_t rows) {
          all.ids.resize(rows);
          all.values.resize(rows * dim());
          return all.values.data();
        },
        [&](size_t i, Key key) { all.ids[i] = Int64Value(key); }};
    call.with_counts = true;
    Run(call);
    all.counts = std::move(call.counts);
    return all;
  }

  // With `ranks`, as one shard of several does it.
  Found Search(absl::Span<const float> queries, Asked asked, size_t shard = 0,
               absl::Span<double> ranks = {}) {
    const size_t count = queries.size() / dim();
    if (!asked.exclude) asked.exclude = IdLists(count);
    std::deque<KeyListViews> views;
    const auto view = [&](const auto& lists) -> std::optional<KeyLists> {
      if (!lists) return std::nullopt;
      return views.emplace_back(ViewsOf(*lists)).lists();
    };
    SearchRequest request = {queries, asked.k, asked.cosine};
    request.filters.exclude = view(asked.exclude);
    request.filters.allow = view(asked.allow);
    request.filters.deny = view(asked.deny);
    request.filters.among = view(asked.among);
    request.filters.with_tags = view(asked.with_tags);
    request.filters.with_any_tag = view(asked.with_any_tag);
    request.filters.without_tags = view(asked.without_tags);
    request.temperature = asked.temperature;
    request.recall = asked.recall;
    request.popular = asked.popular;
    request.ranks = ranks;
    Found found = {Ids(count * asked.k), Floats(count * asked.k)};
    const auto sink = [&](size_t i, Key key) {
      found.ids[i] = Int64Value(key);
    };
    stores_[shard].Run(
        calls::Search{request, sink, absl::MakeSpan(found.scores)}, threads);
    return found;
  }
  // `ids` has as many for each query.
  Floats Score(const Floats& queries, const Ids& ids, bool cosine) {
    const size_t each = ids.size() / (queries.size() / dim());
    Floats scores(ids.size());
    Run(calls::Score{queries,
                     {KeysOf(ids), Range(0, ids.size() + 1, each)},
                     cosine,
                     absl::MakeSpan(scores)});
    return scores;
  }

  // It has keys, and from a whole table also values.
  Sample Draw(const DrawRequest& request, const Positives& positives) {
    if (stores_.size() == 1) {
      calls::DrawSample call = {request, &positives, {true, true}};
      Run(call);
      return std::move(call.sample);
    }
    std::vector<Memo> memos(stores_.size());
    std::vector<absl::string_view> offers;
    for (size_t s = 0; s < stores_.size(); ++s) {
      stores_[s].DrawWithTimes(request, positives, memos[s], threads);
      offers.push_back(memos[s].view());
    }
    return Choose(offers, KeyType::kInt64, request, positives);
  }

  Threads threads;  // Lent to every call.

 private:
  const TableOptions options_;
  std::deque<LocalStore> stores_;
};

}  // namespace carls::test
