// Ops that look up and pool many features, on many tables.

#include <algorithm>
#include <atomic>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/status.h"
#include "kernels/client/pooling.h"
#include "kernels/model/feature.h"
#include "kernels/ops/feature_inputs.h"
#include "kernels/ops/table_op.h"
#include "kernels/ops/tensors.h"
#include "kernels/remote/bundle.h"
#include "kernels/store/calls.h"

namespace carls {
namespace {

// Works on all tables, whichever fail. Few keys are not worth waking a thread.
absl::Status ForTables(
    const Call& call, size_t keys,
    absl::FunctionRef<absl::Status(const Call&, size_t table)> work) {
  const size_t count = call.table_count();
  std::vector<absl::Status> results(count);
  call.threads().For(count, keys < 2 * Grain(0) ? count : 1,
                     [&](size_t begin, size_t end) {
                       for (size_t t = begin; t < end; ++t)
                         results[t] = work(call.On(t), t);
                     });
  for (const absl::Status& result : results) CARLS_RETURN_IF_ERROR(result);
  return absl::OkStatus();
}

// Where each feature starts in a row of all, and then the row's width.
std::vector<int64_t> OffsetsOf(const Call& call, const FeatureSpecs& specs) {
  std::vector<int64_t> offsets = {0};
  for (const FeatureSpec& spec : specs.all)
    offsets.push_back(offsets.back() + call.On(spec.table).options().dim);
  return offsets;
}

absl::StatusOr<std::vector<bool>> TrainAttr(tf::OpKernelConstruction* context,
                                            int tables) {
  std::vector<bool> train;
  CARLS_RETURN_IF_ERROR(context->GetAttr("train", &train));
  CARLS_RETURN_IF_ERROR(
      CheckRange("The length of train", train.size(), tables, tables));
  return train;
}

absl::Status CheckValueCount(int count, const FeatureSpecs& specs,
                             bool concatenate) {
  const size_t needed = concatenate ? 1 : specs.all.size();
  return CheckRange("value_count", count, needed, needed);
}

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
      for (int i = 0; i + 1 < c->num_outputs(); ++i)
        c->set_output(i, c->UnknownShape());
      c->set_output(c->num_outputs() - 1, c->Scalar());
      return absl::OkStatus();
    });

class LookupFeaturesOp : public TableOp {
 public:
  explicit LookupFeaturesOp(tf::OpKernelConstruction* context)
      : TableOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("unknown", &unknown_));
    OP_REQUIRES_OK(context, context->GetAttr("count", &count_));
    OP_REQUIRES_OK(context, context->GetAttr("concatenate", &concatenate_));
    OP_REQUIRES_OK(context, context->GetAttr("value_count", &value_count_));
    OP_REQUIRES_VALUE(train_, context, TrainAttr(context, table_count()));
    OP_REQUIRES_VALUE(specs_, context, ReadInputSpecs(def(), table_count()));
    OP_REQUIRES_OK(context,
                   CheckValueCount(value_count_, specs_, concatenate_));
  }

 private:
  // One table's part.
  struct Lookup {
    std::vector<Feature> features;
    std::vector<BagRows<float>> results;
    Bags bags;
    Buffer<float> sums;
    calls::Pool pool;
  };

  absl::Status Run(const Call& call) const override {
    std::vector<FeatureInput> inputs(specs_.all.size());
    size_t keys = 0;
    for (size_t f = 0; f < specs_.all.size(); ++f) {
      CARLS_ASSIGN_OR_RETURN(
          inputs[f], ReadFeature(call.On(specs_.all[f].table), specs_, f,
                                 table_count() + 1));
      keys += inputs[f].feature.columns[0].size();
    }
    CARLS_ASSIGN_OR_RETURN(const auto results, OutputValues(call, inputs));
    std::vector<Lookup> lookups(table_count());
    for (size_t f = 0; f < inputs.size(); ++f) {
      lookups[specs_.all[f].table].features.push_back(
          std::move(inputs[f].feature));
      lookups[specs_.all[f].table].results.push_back(results[f]);
    }

    absl::Mutex allocating;
    const auto finish = [&](const Call& own, size_t t) {
      const Lookup& lookup = lookups[t];
      FinishBags(lookup.bags, lookup.pool.sums.data(), own.options().dim,
                 lookup.results, own.threads());
      const auto allocate = [&](size_t bytes) {
        absl::MutexLock lock(allocating);
        return own.MemoOutput(value_count_ + t)(bytes);
      };
      if (!own.IsNeeded(value_count_ + t) ||
          (!train_[t] && specs_.weighted_count == 0))
        return allocate(0).status();
      return WritePoolMemo(
          {own.table().NextOrigin(), lookup.pool.unknown, count_}, lookup.bags,
          lookup.pool.known, allocate);
    };
    // A local table finishes while its bags are in cache.
    CARLS_RETURN_IF_ERROR(ForTables(call, keys, [&](const Call& own, size_t t) {
      CARLS_RETURN_IF_ERROR(Prepare(own, lookups[t]));
      if (own.resource().remote()) return absl::OkStatus();
      CARLS_RETURN_IF_ERROR(own.Run(lookups[t].pool));
      const absl::Status status = finish(own, t);
      lookups[t] = {};
      return status;
    }));
    std::vector<Bundle::Task> remote;
    for (size_t t = 0; t < lookups.size(); ++t) {
      if (TableResource& resource = call.On(t).resource(); resource.remote())
        remote.push_back(
            {&resource.table(), resource.remote(), &lookups[t].pool});
    }
    CARLS_RETURN_IF_ERROR(Bundle::RunAll(remote, call.threads()));
    if (!remote.empty())
      CARLS_RETURN_IF_ERROR(
          ForTables(call, keys, [&](const Call& own, size_t t) {
            return own.resource().remote() ? finish(own, t) : absl::OkStatus();
          }));
    return call.OutputScalar(call.output_count() - 1, 0.0f);
  }

  absl::Status Prepare(const Call& call, Lookup& lookup) const {
    CARLS_ASSIGN_OR_RETURN(lookup.bags,
                           Bags::Of(lookup.features, call.options()));
    const size_t dim = call.options().dim,
                 floats = lookup.bags.lists().size() * dim;
    const bool in_place =
        lookup.results.size() == 1 && lookup.results[0].stride == dim;
    if (!in_place) {
      CARLS_RETURN_IF_ERROR(CheckMemory(4.0 * floats, "This lookup"));
      lookup.sums = Buffer<float>(floats);
    }
    CARLS_ASSIGN_OR_RETURN(const Unknown unknown, call.ReadUnknown(unknown_));
    lookup.pool = {
        lookup.bags.lists(),
        lookup.bags.weights(),
        unknown,
        {in_place ? lookup.results[0].data : lookup.sums.data(), floats}};
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<BagRows<float>>> OutputValues(
      const Call& call, const std::vector<FeatureInput>& inputs) const {
    const std::vector<int64_t> offsets = OffsetsOf(call, specs_);
    const int64_t batch = inputs[0].feature.bag_count;
    std::vector<BagRows<float>> results;
    absl::Span<float> values;
    for (size_t f = 0; f < inputs.size(); ++f) {
      const tf::TensorShape& leading = inputs[f].leading;
      const int64_t width =
          concatenate_ ? offsets.back() : offsets[f + 1] - offsets[f];
      if (concatenate_ &&
          (leading.dims() == 0 || leading.dim_size(0) != batch ||
           leading.num_elements() != batch)) {
        return Invalid(
            specs_.all[f].name, " gives rows in the shape ",
            leading.DebugString(),
            ", but concatenate needs one for each example of the batch.");
      }
      if (!concatenate_ || f == 0) {
        CARLS_ASSIGN_OR_RETURN(
            values,
            call.Output<float>(
                f, concatenate_ ? tf::TensorShape({batch}) : leading, {width}));
      }
      results.push_back(
          {values.data() + (concatenate_ && batch > 0 ? offsets[f] : 0),
           inputs[f].feature.bag_count, static_cast<size_t>(width)});
    }
    return results;
  }

  FeatureSpecs specs_;
  std::vector<bool> train_;
  std::string unknown_;
  bool count_;
  bool concatenate_;
  int value_count_;
};
CARLS_REGISTER_KERNEL("CarlsLookupFeatures", LookupFeaturesOp);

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
    .CARLS_GRADIENT_INPUTS.SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->Scalar());
      for (int i = 1; i < c->num_outputs(); ++i)
        c->set_output(i, c->UnknownShape());
      return absl::OkStatus();
    });

class LookupFeaturesGradientOp : public TableOp {
 public:
  explicit LookupFeaturesGradientOp(tf::OpKernelConstruction* context)
      : TableOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("concatenate", &concatenate_));
    OP_REQUIRES_OK(context, context->GetAttr("value_count", &value_count_));
    OP_REQUIRES_VALUE(train_, context, TrainAttr(context, table_count()));
    OP_REQUIRES_OK(context, context->GetAttr("wanted", &wanted_));
    OP_REQUIRES_VALUE(specs_, context,
                      FeatureSpecs::Read(def(), table_count()));
    OP_REQUIRES_OK(context,
                   CheckValueCount(value_count_, specs_, concatenate_));
    for (int64_t count : {int64_t{context->num_outputs() - 1},
                          static_cast<int64_t>(wanted_.size())})
      OP_REQUIRES_OK(context,
                     CheckRange("The number of weights", count,
                                specs_.weighted_count, specs_.weighted_count));
  }

 private:
  int first_upstream() const { return 3 * table_count(); }
  int first_weights() const { return first_upstream() + value_count_; }

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto features, ReadFeatures(call));
    size_t keys = 0;
    for (int t = 0; t < table_count(); ++t)
      keys += call.ReadMemo(2 * table_count() + t).size() / 64;
    std::atomic<float> to_anchor = 0;
    CARLS_RETURN_IF_ERROR(
        ForTables(call, keys, [&](const Call& own, size_t t) -> absl::Status {
          const auto has_weights = [](const FeatureGradient& feature) {
            return feature.to_weights.has_value();
          };
          if (!train_[t] &&
              std::none_of(features[t].begin(), features[t].end(), has_weights))
            return absl::OkStatus();
          CARLS_ASSIGN_OR_RETURN(
              Gradient gradient,
              PoolGradient(own.table(), own.ReadMemo(2 * table_count() + t),
                           features[t], own.threads()));
          if (!train_[t]) return absl::OkStatus();
          const size_t ticket =
              std::count(train_.begin(), train_.begin() + t, true);
          CARLS_ASSIGN_OR_RETURN(const float zero,
                                 own.Queue(std::move(gradient), ticket));
          if (zero != 0) to_anchor = zero;
          return absl::OkStatus();
        }));
    return call.OutputScalar<float>(0, to_anchor);
  }

  // For each table, its features.
  absl::StatusOr<std::vector<std::vector<FeatureGradient>>> ReadFeatures(
      const Call& call) const {
    const std::vector<int64_t> offsets = OffsetsOf(call, specs_);
    std::vector<std::vector<FeatureGradient>> features(table_count());
    for (size_t f = 0; f < specs_.all.size(); ++f) {
      const FeatureSpec& spec = specs_.all[f];
      const auto upstream =
          Values<float>(call.input(first_upstream() + (concatenate_ ? 0 : f)));
      const size_t width =
          concatenate_ ? offsets.back() : offsets[f + 1] - offsets[f];
      if (upstream.size() % width != 0) return ForeignMemoError();
      FeatureGradient& feature = features[spec.table].emplace_back();
      feature.upstream = {
          upstream.data() +
              (concatenate_ && !upstream.empty() ? offsets[f] : 0),
          upstream.size() / width, width};
      feature.combiner = spec.combiner;
      if (spec.weights < 0) continue;
      const bool wanted =
          wanted_[spec.weights] && call.IsNeeded(1 + spec.weights);
      CARLS_ASSIGN_OR_RETURN(
          const auto room,
          call.Output<float>(
              1 + spec.weights,
              wanted ? call.input(first_weights() + spec.weights).shape()
                     : tf::TensorShape({0})));
      if (wanted) feature.to_weights = room;
    }
    return features;
  }

  FeatureSpecs specs_;
  bool concatenate_;
  int value_count_;
  std::vector<bool> train_;
  std::vector<bool> wanted_;
};
CARLS_REGISTER_KERNEL("CarlsLookupFeaturesGradient", LookupFeaturesGradientOp);

// The keys that one feature makes for a table, and the row splits of their
// lists. Without a combiner, padding keeps its place. With weights, `sources`
// says which each key has.
REGISTER_OP("CarlsFeatureKeys")
    .Input("padding_key: key_type")
    .CARLS_FEATURE_INPUTS.Output("made: key_type")
    .Output("made_splits: int64")
    .Output("sources: int64")
    .CARLS_FEATURE_ATTRS.Attr("key_type: {string, int64}")
    .SetShapeFn(VectorOutputs);

class FeatureKeysOp : public FileOp {
 public:
  explicit FeatureKeysOp(tf::OpKernelConstruction* context) : FileOp(context) {
    OP_REQUIRES_VALUE(specs_, context, ReadInputSpecs(def(), 1));
  }

 private:
  absl::Status Run(tf::OpKernelContext* context) const override {
    TableOptions options;
    options.name = specs_.all[0].name;
    if (context->input_dtype(0) == tf::DT_INT64)
      options.key_type = KeyType::kInt64;
    const Tensors call(context, options);
    CARLS_RETURN_IF_ERROR(call.CheckScalar(0, "padding_key"));
    CARLS_ASSIGN_OR_RETURN(const auto padding, call.ReadKeys(0, "padding_key"));
    options.padding_key = padding[0];
    CARLS_ASSIGN_OR_RETURN(const FeatureInput input,
                           ReadFeature(call, specs_, 0, 1));
    CARLS_ASSIGN_OR_RETURN(const Bags bags,
                           Bags::Of({&input.feature, 1}, options,
                                    input.feature.combiner == Combiner::kNone));
    CARLS_RETURN_IF_ERROR(call.OutputKeyList(0, bags.lists().keys));
    CARLS_RETURN_IF_ERROR(call.OutputCopy<int64_t>(1, bags.lists().starts));
    return call.OutputCopy<int64_t>(
        2, std::vector<int64_t>(bags.sources().begin(), bags.sources().end()));
  }

  FeatureSpecs specs_;
};
CARLS_REGISTER_KERNEL("CarlsFeatureKeys", FeatureKeysOp);

}  // namespace
}  // namespace carls
