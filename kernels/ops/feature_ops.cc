// Ops that look up and pool many features, on many tables.

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/synchronization/mutex.h"
#include "kernels/client/pooling.h"
#include "kernels/ops/feature_specs.h"
#include "kernels/ops/table_op.h"
#include "kernels/platform/guarded.h"
#include "kernels/remote/bundle.h"

namespace carls {
namespace {

// Works on all tables, whichever fail. Few keys are not worth waking a thread.
void ForTables(const Call& call, size_t keys,
               absl::FunctionRef<void(const Call&, size_t table)> work) {
  const size_t count = call.table_count();
  Raise(call.threads().TryEach(
      count, keys < 2 * Grain(0) ? count : 1,
      [&](size_t t) { Raise(Guarded([&] { work(call.On(t), t); })); }));
}

// What a lookup of features and its gradient share. With many features, it
// pays to read the attributes only once.
struct FeaturesOp : TableOp {
  const FeatureSpecs specs{def(), table_count()};
  const std::vector<bool> train = ListAttr<bool>(def(), "train", table_count());
  const bool concatenate = Attr<bool>(def(), "concatenate");
  const int value_count = concatenate ? 1 : specs.all.size();

  explicit FeaturesOp(tf::OpKernelConstruction* context) : TableOp(context) {
    CheckRange("value_count", Attr<int>(def(), "value_count"), value_count,
               value_count);
  }

  // Where each feature starts in a row of all, and then the row's width.
  std::vector<int64_t> Offsets(const Call& call) const {
    std::vector<int64_t> offsets = {0};
    for (const FeatureSpec& spec : specs.all)
      offsets.push_back(offsets.back() + call.table(spec.table).options().dim);
    return offsets;
  }
};

// One table's part of a lookup.
struct TableLookup {
  std::vector<Feature> features;
  std::vector<BagRows<float>> results;
  Bags bags;
  Buffer<float> sums;
  calls::Pool pool;
};

void Prepare(const Call& call, Unknown unknown, TableLookup& lookup) {
  lookup.bags = Bags::Of(lookup.features, call.options());
  const size_t dim = call.options().dim,
               floats = lookup.bags.lists().size() * dim;
  const bool in_place =
      lookup.results.size() == 1 && lookup.results[0].stride == dim;
  if (!in_place) {
    CheckMemory(4.0 * floats, "This lookup");
    lookup.sums = Buffer<float>(floats);
  }
  lookup.pool = {
      lookup.bags.lists(),
      lookup.bags.weights(),
      unknown,
      {in_place ? lookup.results[0].data : lookup.sums.data(), floats}};
}

std::vector<BagRows<float>> OutputValues(
    const FeaturesOp& op, const Call& call,
    const std::vector<CheckedFeature>& inputs) {
  const std::vector<int64_t> offsets = op.Offsets(call);
  const int64_t batch = inputs[0].feature.bag_count;
  std::vector<BagRows<float>> results;
  absl::Span<float> values;
  for (size_t f = 0; f < inputs.size(); ++f) {
    const Shape& leading = inputs[f].leading;
    const size_t width =
        op.concatenate ? offsets.back() : offsets[f + 1] - offsets[f];
    if (op.concatenate && (leading.empty() || leading[0] != batch ||
                           ElementCount(leading) != batch))
      Refuse(op.specs.all[f].name, " gives rows in the shape ",
             ShapeText(leading),
             ", but concatenate needs one for each example of the batch.");
    if (!op.concatenate || f == 0)
      values = call.Output<float>(
          f, WithAxis(op.concatenate ? Shape{batch} : leading, width));
    results.push_back(
        {values.data() + (op.concatenate && batch > 0 ? offsets[f] : 0),
         inputs[f].feature.bag_count, width});
  }
  return results;
}

// `values` has each feature's result, or with `concatenate` one matrix of all.
// Python sets their shapes. The gradient trains the tables that `train` marks.
// See CarlsLookup for the rest.
CARLS_OP(CarlsLookupFeatures, FeaturesOp,
         Inputs(kTables, "anchor: float", kFeatureInputs, kTicket),
         Outputs("values: value_count * float", "memos: table_count * uint8",
                 "probe: float"),
         Attrs(kFeatureInputTypes, kFeatureAttrs, kTableCount,
               "value_count: int >= 1", "concatenate: bool",
               "unknown: {'initial_value', 'mean', 'by_ticket'}", "count: bool",
               "train: list(bool)", "table_ids: list(string)",
               "sharded: bool = false", kTicketCount)) {
  std::vector<CheckedFeature> inputs(specs.all.size());
  size_t keys = 0;
  for (size_t f = 0; f < inputs.size(); ++f) {
    inputs[f] = specs.Read(call.On(specs.all[f].table), f);
    keys += inputs[f].feature.columns[0].size();
  }
  const std::vector<BagRows<float>> results = OutputValues(*this, call, inputs);
  std::vector<TableLookup> lookups(table_count());
  for (size_t f = 0; f < inputs.size(); ++f) {
    TableLookup& lookup = lookups[specs.all[f].table];
    lookup.features.push_back(std::move(inputs[f].feature));
    lookup.results.push_back(results[f]);
  }
  call.OutputScalars(call.output_count() - 1, 0.0f);

  const Unknown unknown = call.ReadUnknown();
  const bool count = call.Attr<bool>("count");
  absl::Mutex allocating;
  const auto finish = [&](const Call& own, size_t t) {
    const TableLookup lookup = std::move(lookups[t]);
    FinishBags(lookup.bags, lookup.pool.sums.data(), own.options().dim,
               lookup.results, own.threads());
    const auto allocate = [&](size_t bytes) {
      absl::MutexLock lock(allocating);
      return own.MemoOutput(value_count + t)(bytes);
    };
    if (!own.IsNeeded(value_count + t) ||
        (!train[t] && specs.weighted_count == 0)) {
      allocate(0);
      return;
    }
    WritePoolMemo({own.client().NextOrigin(), unknown, count}, lookup.bags,
                  lookup.pool.known, allocate);
  };
  // A local table finishes while its bags are in cache.
  ForTables(call, keys, [&](const Call& own, size_t t) {
    Prepare(own, unknown, lookups[t]);
    if (own.table().remote()) return;
    own.Run(lookups[t].pool);
    finish(own, t);
  });
  std::vector<Bundle::Task> remote;
  for (size_t t = 0; t < lookups.size(); ++t) {
    if (const Table& table = call.table(t); table.remote())
      remote.push_back({&table.client(), table.remote(), &lookups[t].pool});
  }
  if (remote.empty()) return;
  Bundle::RunAll(remote, call.threads());
  ForTables(call, keys, [&](const Call& own, size_t t) {
    if (own.table().remote()) finish(own, t);
  });
}

// For each table, what the backward pass is given for its features.
std::vector<std::vector<FeatureGradient>> ReadGradients(const FeaturesOp& op,
                                                        const Call& call) {
  const auto wanted =
      ListAttr<bool>(op.def(), "wanted", op.specs.weighted_count);
  const std::vector<int64_t> offsets = op.Offsets(call);
  std::vector<std::vector<FeatureGradient>> features(call.table_count());
  for (size_t f = 0; f < op.specs.all.size(); ++f) {
    const FeatureSpec& spec = op.specs.all[f];
    const auto upstream = call.Values({"upstream", op.concatenate ? 0 : f});
    const size_t width =
        op.concatenate ? offsets.back() : offsets[f + 1] - offsets[f];
    if (upstream.size() % width != 0) RefuseForeignMemo();
    FeatureGradient& feature = features[spec.table].emplace_back();
    feature.upstream = {
        upstream.data() +
            (op.concatenate && !upstream.empty() ? offsets[f] : 0),
        upstream.size() / width, width};
    feature.combiner = spec.combiner;
    if (spec.weights < 0) continue;
    const int output = 1 + spec.weights;
    if (wanted[spec.weights] && call.IsNeeded(output)) {
      feature.to_weights =
          call.OutputLike(output, Input("weights", spec.weights));
    } else {
      call.Output<float>(output, {0});
    }
  }
  return features;
}

// `weights` are there for their shapes. The gradient of those that are not
// `wanted`, or that nothing reads, is empty. See CarlsLookupGradient for the
// rest.
CARLS_OP(CarlsLookupFeaturesGradient, FeaturesOp,
         Inputs(kTables, "order: table_count * resource",
                "memos: table_count * uint8", "upstream: value_count * float",
                "weights: weighted_count * float", "loss_scale: float",
                kGradientInputs),
         Outputs("anchor_gradient: float",
                 "weight_gradients: weighted_count * float"),
         Attrs(kFeatureAttrs, kTableCount, "value_count: int >= 1",
               "weighted_count: int >= 0", "concatenate: bool",
               "train: list(bool)", "wanted: list(bool)",
               "sharded: bool = false", kGradientAttrs),
         Shapes(kScalar, AnyShape)) {
  const auto features = ReadGradients(*this, call);
  size_t keys = 0;
  for (const tf::Tensor& memo : call.list("memos"))
    keys += memo.NumElements() / 64;
  std::atomic<float> to_anchor = 0;
  ForTables(call, keys, [&](const Call& own, size_t t) {
    const auto has_weights = [](const FeatureGradient& feature) {
      return feature.to_weights.has_value();
    };
    if (!train[t] && absl::c_none_of(features[t], has_weights)) return;
    Gradient gradient = PoolGradient(own.client(), own.Bytes({"memos", t}),
                                     features[t], own.threads());
    if (!train[t]) return;
    const size_t ticket = std::count(train.begin(), train.begin() + t, true);
    if (const float zero = own.Queue(std::move(gradient), ticket); zero != 0)
      to_anchor = zero;
  });
  call.OutputScalars(0, to_anchor.load());
}

// The keys that one feature makes for a table, and the row splits of their
// lists. Without a combiner, padding keeps its place. With weights, `sources`
// says which each key has.
CARLS_OP(CarlsFeatureKeys, PlainOp,
         Inputs("padding_key: key_type", kFeatureInputs),
         Outputs("made: key_type", "made_splits: int64", "sources: int64"),
         Attrs(kFeatureInputTypes, kFeatureAttrs, kKeyType), Shapes(kVector)) {
  const FeatureSpecs specs(def(), 1);
  TableOptions options;
  options.name = specs.all[0].name;
  options.key_type = call.KeyArrayOf("padding_key").type();
  const Tensors typed(call.context(), options);
  typed.CheckScalar("padding_key");
  options.padding_key = typed.ReadKeys("padding_key")[0];
  const CheckedFeature input = specs.Read(typed, 0);
  const Bags bags = Bags::Of({&input.feature, 1}, options,
                             input.feature.combiner == Combiner::kNone);
  typed.OutputKeyList(0, bags.lists().keys);
  typed.OutputCopy<int64_t>(1, bags.lists().starts);
  typed.OutputCopy<int64_t>(
      2, std::vector<int64_t>(bags.sources().begin(), bags.sources().end()));
}

}  // namespace
}  // namespace carls
