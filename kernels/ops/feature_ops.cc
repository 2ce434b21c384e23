// Ops that look up and pool many features, on many tables.

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/synchronization/mutex.h"
#include "kernels/client/pooling.h"
#include "kernels/ops/feature_specs.h"
#include "kernels/ops/table_op.h"
#include "kernels/remote/bundle.h"

namespace carls {
namespace {

// Works on all tables, whichever fail. Few keys are not worth waking a thread.
void ForTables(const Call& call, size_t keys,
               absl::FunctionRef<void(const Call&, size_t table)> work) {
  const size_t count = call.table_count();
  std::vector<absl::Status> results(count);
  call.threads().For(count, keys < 2 * Grain(0) ? count : 1,
                     [&](size_t begin, size_t end) {
                       for (size_t t = begin; t < end; ++t)
                         results[t] = StatusOf([&] { work(call.On(t), t); });
                     });
  for (const absl::Status& result : results) Raise(result);
}

// What a lookup of features and its gradient share.
struct FeaturesOp : TableOp {
  const FeatureSpecs specs{def(), table_count()};
  const std::vector<bool> train = ListAttr<bool>(def(), "train", table_count());
  const bool concatenate = Attr<bool>(def(), "concatenate");
  const int value_count = concatenate ? 1 : specs.all.size();

  explicit FeaturesOp(tf::OpKernelConstruction* context) : TableOp(context) {
    Raise(CheckRange("value_count", Attr<int>(def(), "value_count"),
                     value_count, value_count));
  }

  // Where each feature starts in a row of all, and then the row's width.
  std::vector<int64_t> Offsets(const Call& call) const {
    std::vector<int64_t> offsets = {0};
    for (const FeatureSpec& spec : specs.all)
      offsets.push_back(offsets.back() + call.table(spec.table).options().dim);
    return offsets;
  }
};

// `values` has each feature's result, or with `concatenate` one matrix of all.
// Python sets their shapes. The gradient trains the tables that `train` marks.
// See CarlsLookup for the rest.
REGISTER_OP("CarlsLookupFeatures")
    .Input("tables: table_count * resource")
    .Input("anchor: float")
    .CARLS_FEATURE_INPUTS.Output("values: value_count * float")
    .Output("memos: table_count * uint8")
    .Output("probe: float")
    .CARLS_FEATURE_ATTRS.Attr("table_count: int >= 1")
    .Attr("value_count: int >= 1")
    .Attr("concatenate: bool")
    .Attr("unknown: {'initial_value', 'mean', 'by_ticket'}")
    .Attr("count: bool")
    .Attr("train: list(bool)")
    .Attr("table_ids: list(string)")
    .Attr("sharded: bool = false")
    .CARLS_TICKET_INPUT.SetShapeFn([](InferenceContext* c) {
      const absl::Status status = Shapes(AnyShape)(c);
      c->set_output(c->num_outputs() - 1, c->Scalar());
      return status;
    });

struct LookupFeaturesOp : FeaturesOp {
  using FeaturesOp::FeaturesOp;
  const std::string unknown = Attr(def(), "unknown");
  const bool count = Attr<bool>(def(), "count");

  // One table's part.
  struct Lookup {
    std::vector<Feature> features;
    std::vector<BagRows<float>> results;
    Bags bags;
    Buffer<float> sums;
    calls::Pool pool;
  };

  void Run(const Call& call) const override {
    std::vector<CheckedFeature> inputs(specs.all.size());
    size_t keys = 0;
    for (size_t f = 0; f < inputs.size(); ++f) {
      inputs[f] = specs.Read(call.On(specs.all[f].table), f, table_count() + 1);
      keys += inputs[f].feature.columns[0].size();
    }
    const std::vector<BagRows<float>> results = OutputValues(call, inputs);
    std::vector<Lookup> lookups(table_count());
    for (size_t f = 0; f < inputs.size(); ++f) {
      Lookup& lookup = lookups[specs.all[f].table];
      lookup.features.push_back(std::move(inputs[f].feature));
      lookup.results.push_back(results[f]);
    }
    call.OutputScalars(call.output_count() - 1, 0.0f);

    absl::Mutex allocating;
    // A local table finishes while its bags are in cache.
    ForTables(call, keys, [&](const Call& own, size_t t) {
      Prepare(own, lookups[t]);
      if (own.table().remote()) return;
      own.Run(lookups[t].pool);
      Finish(own, t, std::move(lookups[t]), allocating);
    });
    std::vector<Bundle::Task> remote;
    for (size_t t = 0; t < lookups.size(); ++t) {
      if (const Table& table = call.table(t); table.remote())
        remote.push_back({&table.client(), table.remote(), &lookups[t].pool});
    }
    if (remote.empty()) return;
    Raise(Bundle::RunAll(remote, call.threads()));
    ForTables(call, keys, [&](const Call& own, size_t t) {
      if (own.table().remote())
        Finish(own, t, std::move(lookups[t]), allocating);
    });
  }

  void Prepare(const Call& call, Lookup& lookup) const {
    lookup.bags = ValueOf(Bags::Of(lookup.features, call.options()));
    const size_t dim = call.options().dim,
                 floats = lookup.bags.lists().size() * dim;
    const bool in_place =
        lookup.results.size() == 1 && lookup.results[0].stride == dim;
    if (!in_place) {
      Raise(CheckMemory(4.0 * floats, "This lookup"));
      lookup.sums = Buffer<float>(floats);
    }
    lookup.pool = {
        lookup.bags.lists(),
        lookup.bags.weights(),
        call.ReadUnknown(unknown),
        {in_place ? lookup.results[0].data : lookup.sums.data(), floats}};
  }

  void Finish(const Call& call, size_t table, Lookup lookup,
              absl::Mutex& allocating) const {
    FinishBags(lookup.bags, lookup.pool.sums.data(), call.options().dim,
               lookup.results, call.threads());
    const auto allocate = [&](size_t bytes) {
      absl::MutexLock lock(allocating);
      return call.MemoOutput(value_count + table)(bytes);
    };
    if (!call.IsNeeded(value_count + table) ||
        (!train[table] && specs.weighted_count == 0))
      return Raise(allocate(0).status());
    Raise(
        WritePoolMemo({call.client().NextOrigin(), lookup.pool.unknown, count},
                      lookup.bags, lookup.pool.known, allocate));
  }

  std::vector<BagRows<float>> OutputValues(
      const Call& call, const std::vector<CheckedFeature>& inputs) const {
    const std::vector<int64_t> offsets = Offsets(call);
    const int64_t batch = inputs[0].feature.bag_count;
    std::vector<BagRows<float>> results;
    absl::Span<float> values;
    for (size_t f = 0; f < inputs.size(); ++f) {
      const Shape& leading = inputs[f].leading;
      const size_t width =
          concatenate ? offsets.back() : offsets[f + 1] - offsets[f];
      if (concatenate && (leading.empty() || leading[0] != batch ||
                          ElementCount(leading) != batch))
        Refuse(specs.all[f].name, " gives rows in the shape ",
               ShapeText(leading),
               ", but concatenate needs one for each example of the batch.");
      if (!concatenate || f == 0)
        values = call.Output<float>(
            f, WithAxis(concatenate ? Shape{batch} : leading, width));
      results.push_back(
          {values.data() + (concatenate && batch > 0 ? offsets[f] : 0),
           inputs[f].feature.bag_count, width});
    }
    return results;
  }
};
CARLS_REGISTER_KERNEL(CarlsLookupFeatures, LookupFeaturesOp);

// `weights` are there for their shapes. The gradient of those that are not
// `wanted`, or that nothing reads, is empty. See CarlsLookupGradient for the
// rest.
REGISTER_OP("CarlsLookupFeaturesGradient")
    .Input("tables: table_count * resource")
    .Input("order: table_count * resource")
    .Input("memos: table_count * uint8")
    .Input("upstream: value_count * float")
    .Input("weights: weighted_count * float")
    .Input("loss_scale: float")
    .Output("anchor_gradient: float")
    .Output("weight_gradients: weighted_count * float")
    .CARLS_FEATURE_ATTRS.Attr("table_count: int >= 1")
    .Attr("value_count: int >= 1")
    .Attr("weighted_count: int >= 0")
    .Attr("concatenate: bool")
    .Attr("train: list(bool)")
    .Attr("wanted: list(bool)")
    .Attr("sharded: bool = false")
    .CARLS_GRADIENT_INPUTS.SetShapeFn(Shapes(kScalar, AnyShape));

struct LookupFeaturesGradientOp : FeaturesOp {
  using FeaturesOp::FeaturesOp;
  const std::vector<bool> wanted =
      ListAttr<bool>(def(), "wanted", specs.weighted_count);
  const int first_memo = 2 * table_count();
  const int first_upstream = 3 * table_count();
  const int first_weights = first_upstream + value_count;

  void Run(const Call& call) const override {
    const auto features = ReadFeatures(call);
    size_t keys = 0;
    for (int t = 0; t < table_count(); ++t)
      keys += call.ReadMemo(first_memo + t).size() / 64;
    std::atomic<float> to_anchor = 0;
    ForTables(call, keys, [&](const Call& own, size_t t) {
      const auto has_weights = [](const FeatureGradient& feature) {
        return feature.to_weights.has_value();
      };
      if (!train[t] && absl::c_none_of(features[t], has_weights)) return;
      Gradient gradient =
          ValueOf(PoolGradient(own.client(), own.ReadMemo(first_memo + t),
                               features[t], own.threads()));
      if (!train[t]) return;
      const size_t ticket = std::count(train.begin(), train.begin() + t, true);
      if (const float zero = own.Queue(std::move(gradient), ticket); zero != 0)
        to_anchor = zero;
    });
    call.OutputScalars(0, to_anchor.load());
  }

  // For each table, its features.
  std::vector<std::vector<FeatureGradient>> ReadFeatures(
      const Call& call) const {
    const std::vector<int64_t> offsets = Offsets(call);
    std::vector<std::vector<FeatureGradient>> features(table_count());
    for (size_t f = 0; f < specs.all.size(); ++f) {
      const FeatureSpec& spec = specs.all[f];
      const auto upstream = call.Values(first_upstream + (concatenate ? 0 : f));
      const size_t width =
          concatenate ? offsets.back() : offsets[f + 1] - offsets[f];
      if (upstream.size() % width != 0) Raise(ForeignMemoError());
      FeatureGradient& feature = features[spec.table].emplace_back();
      feature.upstream = {
          upstream.data() + (concatenate && !upstream.empty() ? offsets[f] : 0),
          upstream.size() / width, width};
      feature.combiner = spec.combiner;
      if (spec.weights < 0) continue;
      const int output = 1 + spec.weights;
      if (wanted[spec.weights] && call.IsNeeded(output)) {
        feature.to_weights =
            call.OutputLike(output, first_weights + spec.weights);
      } else {
        call.Output<float>(output, {0});
      }
    }
    return features;
  }
};
CARLS_REGISTER_KERNEL(CarlsLookupFeaturesGradient, LookupFeaturesGradientOp);

// The keys that one feature makes for a table, and the row splits of their
// lists. Without a combiner, padding keeps its place. With weights, `sources`
// says which each key has.
REGISTER_OP("CarlsFeatureKeys")
    .Input("padding_key: key_type")
    .CARLS_FEATURE_INPUTS.Output("made: key_type")
    .Output("made_splits: int64")
    .Output("sources: int64")
    .CARLS_FEATURE_ATTRS.Attr("key_type: {string, int64}")
    .SetShapeFn(Shapes(kVector));

struct FeatureKeysOp : PlainOp {
  using PlainOp::PlainOp;
  const FeatureSpecs specs{def(), 1};

  void Run(const Tensors& plain) const override {
    TableOptions options;
    options.name = specs.all[0].name;
    options.key_type = plain.KeyArrayOf(0).type();
    const Tensors call(plain.context(), options);
    call.CheckScalar(0, "padding_key");
    options.padding_key = call.ReadKeys(0, "padding_key")[0];
    const CheckedFeature input = specs.Read(call, 0, 1);
    const Bags bags =
        ValueOf(Bags::Of({&input.feature, 1}, options,
                         input.feature.combiner == Combiner::kNone));
    call.OutputKeyList(0, bags.lists().keys);
    call.OutputCopy<int64_t>(1, bags.lists().starts);
    call.OutputCopy<int64_t>(
        2, std::vector<int64_t>(bags.sources().begin(), bags.sources().end()));
  }
};
CARLS_REGISTER_KERNEL(CarlsFeatureKeys, FeatureKeysOp);

}  // namespace
}  // namespace carls
