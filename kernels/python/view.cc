#include "kernels/python/view.h"

#include <cmath>
#include <list>

#include "absl/strings/match.h"
#include "kernels/base/status.h"
#include "kernels/client/pooling.h"
#include "kernels/model/feature.h"
#include "kernels/python/key_arrays.h"
#include "kernels/python/runtime.h"
#include "kernels/service/forks.h"
#include "kernels/store/calls.h"

namespace carls {
namespace {

// A key as a string here, as a Python object and in its array, and its score.
constexpr double kResultBytes = 128;

template <class T, int kFlags>
absl::Span<T> SpanOf(py::array_t<T, kFlags>& array) {
  return {array.mutable_data(), static_cast<size_t>(array.size())};
}

absl::Span<const float> FloatsOf(const Floats& array) {
  return {array.data(), static_cast<size_t>(array.size())};
}

Unknown UnknownAs(bool initial_values) {
  return initial_values ? Unknown::kInitialValue : Unknown::kMean;
}

KeyLists CheckedLists(Keys keys, const std::vector<int64_t>& starts,
                      bool fits) {
  if (!fits || !AreRowSplits(starts, keys.size()))
    throw py::value_error(
        "The row splits do not fit the keys and the queries.");
  return {keys, starts};
}

// Reads filters into a request, and owns what that then refers to.
class FilterArguments {
 public:
  FilterArguments(const TableOptions& options, size_t queries,
                  SearchRequest& request)
      : options_(options),
        queries_(queries),
        no_lists_(queries + 1),
        request_(request) {
    request.exclude = {{}, no_lists_};
  }

  void Read(const std::string& name, ListsArgument given) {
    const bool tags = absl::StartsWith(name, "with");
    const Keys keys =
        keys_
            .emplace_back(ReadKeyArray(
                name, given.first, tags ? KeyType::kString : options_.key_type,
                tags ? Key() : options_.padding_key))
            .keys();
    const auto& starts = starts_.emplace_back(std::move(given.second));
    const bool for_each = starts.size() == queries_ + 1;
    const KeyLists lists =
        CheckedLists(keys, starts,
                     name == "own" ? keys.size() == queries_
                                   : for_each || starts.size() == 2);
    if (name == "exclude" && for_each) {
      request_.exclude = lists;
    } else if (name == "exclude" || name == "deny") {
      denied_.insert(denied_.end(), keys.begin(), keys.end());
      request_.deny = denied_;
    }
    if (name == "allow") request_.allow = keys;
    if (name == "own") request_.own = keys;
    request_.reads_own |= name == "own";
    if (name == "among") request_.among = lists;
    if (name == "with_tags") request_.with_tags = lists;
    if (name == "with_any_tag") request_.with_any_tag = lists;
    if (name == "without_tags") request_.without_tags = lists;
  }

 private:
  const TableOptions& options_;
  const size_t queries_;
  const std::vector<int64_t> no_lists_;
  SearchRequest& request_;
  std::list<OwnedKeys> keys_;
  std::list<std::vector<int64_t>> starts_;
  std::vector<Key> denied_;
};

}  // namespace

View::View(std::shared_ptr<HostedTable> table, bool cancellable)
    : hosted_(std::move(table)),
      options_(hosted_, &hosted_->options()),
      cancellation_(cancellable ? std::make_unique<Cancellation>() : nullptr) {}

View::View(TableOptions options, std::unique_ptr<RemoteStore> store)
    : remote_(std::move(store)),
      options_(std::make_shared<TableOptions>(std::move(options))) {}

View::~View() {
  // Closing the connection would wait for threads that a child does not have.
  if (IsForkedFromGrpc()) static_cast<void>(remote_.release());
}

void View::Cancel() {
  if (cancellation_) cancellation_->Cancel();
}

template <class Call>
void View::Run(Call&& call, bool may_be_long) {
  if (remote_) Raise(ClaimGrpc());
  Store& store = remote_ ? *remote_ : hosted_->store();
  RunOrRaise(
      remote_       ? Work::kRemote
      : may_be_long ? Work::kLong
                    : Work::kBrief,
      [&](const Threads& threads) { return store.Run(call, threads); },
      cancellation_.get());
}

OwnedKeys View::Read(absl::string_view name, const py::array& keys) const {
  return ReadKeyArray(name, keys, options_->key_type, options_->padding_key);
}

size_t View::CountQueries(const Floats& queries) const {
  if (queries.ndim() == 0)
    throw py::value_error(absl::StrCat(
        "inputs is a scalar, but must have shape [..., ", options_->dim, "]."));
  if (const int64_t last = queries.shape(queries.ndim() - 1);
      last != options_->dim)
    throw py::value_error(absl::StrCat("inputs has last dimension ", last,
                                       ", but table \"", options_->name,
                                       "\" has dim ", options_->dim, "."));
  return queries.size() / options_->dim;
}

Floats View::NewRows(size_t count) const {
  Raise(CheckMemory(4.0 * count * options_->dim, "This lookup"));
  return Floats({count, static_cast<size_t>(options_->dim)});
}

py::dict View::Describe() {
  using namespace py::literals;
  calls::Describe call;
  Run(call);
  const Stats& stats = call.stats;
  return py::dict("rows"_a = stats.rows, "bytes"_a = stats.bytes,
                  "index_bytes"_a = stats.index_bytes,
                  "search_recall"_a = stats.search_recall);
}

Floats View::Lookup(const py::array& given, bool initial_values) {
  const OwnedKeys keys = Read("keys", given);
  Floats rows = NewRows(keys.keys().size());
  Run(calls::Lookup{keys.keys(), UnknownAs(initial_values), SpanOf(rows)});
  return rows;
}

Floats View::Stored(const py::array& given) {
  const OwnedKeys keys = Read("keys", given);
  Floats rows = NewRows(keys.keys().size());
  Run(calls::Lookup{keys.keys(), Unknown::kNaN, SpanOf(rows)});
  // Nor has the padding key one.
  for (size_t i = 0; i < keys.keys().size(); ++i) {
    if (keys.keys()[i] == options_->padding_key) *rows.mutable_data(i) = NAN;
  }
  return rows;
}

Floats View::Pool(const ListsArgument& given,
                  const std::optional<Floats>& weights,
                  const std::string& combiner, bool initial_values) {
  const OwnedKeys keys = Read("keys", given.first);
  const KeyLists lists =
      CheckedLists(keys.keys(), given.second,
                   !weights || weights->size() == given.first.size());
  Column column;
  column.type = options_->key_type;
  column.splits = lists.starts;
  if (column.type == KeyType::kString) {
    column.strings = lists.keys;
  } else if (!lists.keys.empty()) {
    column.integers = {reinterpret_cast<const int64_t*>(lists.keys[0].data()),
                       lists.keys.size()};
  }
  Feature feature;
  feature.bag_count = lists.size();
  feature.columns = {column};
  feature.combiner = combiner == "sum"    ? Combiner::kSum
                     : combiner == "mean" ? Combiner::kMean
                                          : Combiner::kSqrtn;
  if (weights) feature.weights = FloatsOf(*weights);
  const Bags bags = ValueOf(Bags::Of({&feature, 1}, *options_));
  Floats rows = NewRows(lists.size());
  Run(calls::Pool{bags.lists(), bags.weights(), UnknownAs(initial_values),
                  SpanOf(rows)});
  const size_t dim = options_->dim;
  FinishBags(bags, rows.data(), dim, {{rows.mutable_data(), lists.size(), dim}},
             {});
  return rows;
}

py::array_t<int64_t> View::Counts(const py::array& given) {
  const OwnedKeys keys = Read("keys", given);
  py::array_t<int64_t> counts(given.size());
  Run(calls::Counts{keys.keys(), SpanOf(counts)});
  return counts;
}

py::tuple View::Search(const Floats& queries, int64_t k,
                       std::optional<bool> cosine, float recall, bool popular,
                       const py::dict& filters) {
  const size_t count = CountQueries(queries);
  Raise(CheckRange("k", k, 1, kMaxCount));
  Raise(CheckMemory(kResultBytes * count * k, "The result"));
  SearchRequest request = {
      FloatsOf(queries), static_cast<size_t>(k), cosine, {}, std::nullopt};
  request.recall = recall;
  request.popular = popular;
  FilterArguments arguments(*options_, count, request);
  for (const auto [name, lists] : filters)
    arguments.Read(name.cast<std::string>(), lists.cast<ListsArgument>());
  std::vector<py::ssize_t> shape(queries.shape(),
                                 queries.shape() + queries.ndim());
  shape.back() = k;
  KeyResult keys(options_->key_type, shape);
  Floats scores(shape);
  Run(calls::Search{request, keys.sink(), SpanOf(scores)}, true);
  return py::make_tuple(keys.Finish(), scores);
}

Floats View::Score(const Floats& queries, const ListsArgument& given,
                   std::optional<bool> cosine) {
  const OwnedKeys keys = Read("keys", given.first);
  const KeyLists lists =
      CheckedLists(keys.keys(), given.second,
                   given.second.size() == CountQueries(queries) + 1);
  Floats scores(given.first.size());
  Run(calls::Score{FloatsOf(queries), lists, cosine, SpanOf(scores)});
  return scores;
}

py::tuple View::MostCommon(int64_t n) {
  Raise(CheckRange("n", n, 1, kMaxCount));
  KeyResult keys(options_->key_type, {n});
  py::array_t<int64_t> counts(n);
  Run(calls::MostCommon{static_cast<size_t>(n), keys.sink(), SpanOf(counts)});
  return py::make_tuple(keys.Finish(), counts);
}

void View::BuildIndex() { Run(calls::BuildIndex(), true); }

}  // namespace carls
