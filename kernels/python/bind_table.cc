// A table's methods over NumPy arrays, which carls_lite.Table calls.

#include <cmath>
#include <map>

#include "kernels/python/bridge.h"
#include "kernels/python/numpy_arrays.h"
#include "kernels/service/transport.h"

namespace carls {
namespace {

using Floats = NumpyArray<float>;
using GivenKeys = NumpyKeys::Given;

// One call on a view's table. Its copies of keys and tags last as long as it.
struct ViewCall {
  explicit ViewCall(const View& view)
      : view(view), table(*view.table()), results(table.options().key_type) {}

  KeyArray KeysOf(const GivenKeys& given, absl::string_view name = "keys") {
    const TableOptions& options = table.options();
    return Copy(given, name, options.key_type, options.padding_key);
  }
  // By default they are tags.
  KeyArray Copy(const GivenKeys& given, absl::string_view name = "tags",
                KeyType type = KeyType::kString, Key padding = {}) {
    return copies.emplace_back(name, given, type, padding).array();
  }

  // Calls a method of the table that ends in the threads.
  template <class Method, class... Given>
  auto Run(Work work, Method method, Given&&... given) const {
    if (table.remote()) ClaimGrpc();
    return ResultOf(
        table.remote() ? Work::kRemote : work,
        [&](auto& threads) { return (table.*method)(given..., threads); },
        view.cancellation());
  }

  // The same for one that takes the results before them. Returns those.
  template <class Method, class... Given>
  py::object Read(Work work, Method method, Given&&... given) {
    Run(work, method, given..., results);
    return results.Take();
  }

  const View& view;
  Table& table;
  NumpyResults results;
  std::vector<NumpyKeys> copies;
};

Unknown UnknownAs(bool initial_values) {
  return initial_values ? Unknown::kInitialValue : Unknown::kMean;
}

py::dict DescribeView(const View& view) {
  using namespace py::literals;
  const Stats stats = ViewCall(view).Run(Work::kBrief, &Table::Describe);
  return py::dict("rows"_a = stats.rows, "bytes"_a = stats.bytes,
                  "index_bytes"_a = stats.index_bytes,
                  "search_recall"_a = stats.search_recall);
}

py::object LookupKeys(const View& view, GivenKeys keys, bool initial_values,
                      bool biased) {
  ViewCall call(view);
  return call.Read(Work::kBrief, &Table::Lookup, call.KeysOf(keys),
                   UnknownAs(initial_values), biased);
}

// A row starts with NaN if its key has none, as the padding key has not.
py::object StoredRows(const View& view, GivenKeys given) {
  ViewCall call(view);
  const ViewedKeys keys =
      call.Run(Work::kBrief, &Table::Lookup, call.KeysOf(given), Unknown::kNaN,
               false, call.results);
  Floats rows = call.results.Take();
  for (size_t i = 0; i < keys.size(); ++i) {
    if (keys[i] == view.options().padding_key)
      rows.mutable_data()[i * view.options().dim] = NAN;
  }
  return rows;
}

// Several columns are crossed. Those, and one with a prefix, are integers or
// strings as their arrays are.
py::object PoolKeys(const View& view, std::vector<GivenKeys> columns,
                    const std::optional<Floats>& weights,
                    const std::string& combiner, bool initial_values,
                    const std::string& prefix, size_t weighted_column) {
  ViewCall call(view);
  CheckRange("weighted_column", weighted_column, 0, columns.size() - 1);
  FeatureArrays feature = {"This lookup",   {},    CombinerOf(combiner), {},
                           weighted_column, prefix};
  for (GivenKeys& given : columns) {
    const KeyType type = std::get<0>(given).dtype().kind() == 'O'
                             ? KeyType::kString
                             : KeyType::kInt64;
    feature.columns.push_back(columns.size() == 1 && prefix.empty()
                                  ? call.KeysOf(given)
                                  : call.Copy(given, "keys", type));
  }
  if (weights) feature.weights = ArrayOf(*weights);
  return call.Read(Work::kBrief, &Table::Pool, feature,
                   UnknownAs(initial_values));
}

// For Counts and Tags.
template <auto kMethod>
py::object PairForKeys(const View& view, GivenKeys keys) {
  ViewCall call(view);
  return call.Read(Work::kBrief, kMethod, call.KeysOf(keys));
}

// With `own`, the queries are those keys' rows.
py::object SearchView(const View& view, const Floats& inputs, int64_t k,
                      std::optional<bool> cosine, float recall, bool popular,
                      std::map<std::string, GivenKeys, std::less<>> filters,
                      std::optional<GivenKeys> own) {
  ViewCall call(view);
  SearchArrays search = {ArrayOf(inputs), k, cosine, {}, recall, popular};
  for (const FilterKind& kind : kFilterKinds) {
    const auto found = filters.find(kind.name);
    if (found == filters.end()) continue;
    auto& [name, given] = *found;
    search.filters.emplace_back(name, kind.has_tags()
                                          ? call.Copy(given, name)
                                          : call.KeysOf(given, name));
  }
  if ((search.reads_own = own.has_value())) search.own = call.KeysOf(*own);
  return call.Read(Work::kLong, &Table::Search, search);
}

py::object ScoreView(const View& view, const Floats& inputs, GivenKeys keys,
                     std::optional<bool> cosine) {
  ViewCall call(view);
  return call.Read(Work::kBrief, &Table::Score, ArrayOf(inputs),
                   call.KeysOf(keys), cosine);
}

void AssignRows(const View& view, GivenKeys keys, const Floats& values,
                const std::optional<NumpyArray<int64_t>>& counts, bool biased) {
  ViewCall call(view);
  AssignmentArrays rows = {
      call.KeysOf(keys), ArrayOf(values), {}, {}, 0, biased};
  if (counts) rows.counts = ArrayOf(*counts);
  call.Run(Work::kBrief, &Table::Assign, rows);
}

void RemoveKeys(const View& view, GivenKeys keys) {
  ViewCall call(view);
  call.Run(Work::kBrief, &Table::Remove, call.KeysOf(keys));
}

int64_t TagKeys(const View& view, GivenKeys given, GivenKeys tags) {
  ViewCall call(view);
  const KeyArray keys = call.KeysOf(given);
  return call.Run(Work::kBrief, &Table::Tag, keys, call.Copy(tags));
}

void UntagKeys(const View& view, GivenKeys given,
               std::optional<GivenKeys> tags) {
  ViewCall call(view);
  const KeyArray keys = call.KeysOf(given);
  call.Run(Work::kBrief, &Table::Untag, keys,
           tags ? std::optional(call.Copy(*tags)) : std::nullopt);
}

}  // namespace

void BindTable(py::class_<View>& view) {
  view.def("describe", DescribeView)
      .def("lookup", LookupKeys)
      .def("stored", StoredRows)
      .def("pool", PoolKeys)
      .def("counts", PairForKeys<&Table::Counts>)
      .def("tags", PairForKeys<&Table::Tags>)
      .def("search", SearchView)
      .def("score", ScoreView)
      .def("assign", AssignRows)
      .def("remove", RemoveKeys)
      .def("tag", TagKeys)
      .def("untag", UntagKeys);
  view.def("most_common", [](const View& view, int64_t n) {
    return ViewCall(view).Read(Work::kBrief, &Table::MostCommon, n);
  });
  view.def("export", [](const View& view) {
    return ViewCall(view).Read(Work::kBrief, &Table::Export, calls::Export());
  });
  view.def("build_index", [](const View& view, std::optional<bool> cosine) {
    ViewCall(view).Run(Work::kLong, &Table::Run<calls::BuildIndex&>,
                       calls::BuildIndex{cosine});
  });
  view.def("save", [](const View& view, const std::string& path) {
    ViewCall(view).Run(Work::kLong, &Table::Save, path);
  });
}

}  // namespace carls
