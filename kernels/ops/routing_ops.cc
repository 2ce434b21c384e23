// Ops that divide a call among a table's shards, and join their answers.

#include <algorithm>
#include <vector>

#include "kernels/base/float_mode.h"
#include "kernels/ops/tensors.h"
#include "kernels/shards/best.h"

namespace carls {
namespace {

// For each shard, its keys and their places among all. Padding goes nowhere.
REGISTER_OP("CarlsRoute")
    .Input("keys: key_type")
    .Output("parts: shards * key_type")
    .Output("places: shards * int32")
    .CARLS_OPTIONS_ATTRS.Attr("key_type: {string, int64}")
    .Attr("shards: int >= 1")
    .SetShapeFn(Shapes(kVector));

CARLS_KERNEL(CarlsRoute, OptionsOp) {
  const auto keys = call.ReadKeys(0);
  const int shards = call.output_count() / 2;
  std::vector<std::vector<Key>> parts(shards);
  std::vector<std::vector<int32_t>> places(shards);
  for (size_t i = 0; i < keys.size(); ++i) {
    if (keys[i] == call.options().padding_key) continue;
    const int64_t shard = Shard::Of(Fingerprint(keys[i]), shards);
    parts[shard].push_back(keys[i]);
    places[shard].push_back(i);
  }
  for (int shard = 0; shard < shards; ++shard) {
    call.OutputKeyList(shard, parts[shard]);
    call.OutputCopy<int32_t>(shards + shard, places[shard]);
  }
}

// Undoes CarlsRoute for rows of `width` floats. The others of `size` rows are
// zeros. Only stored graphs use `probes` and `probe`.
REGISTER_OP("CarlsStitch")
    .Input("size: int64")
    .Input("parts: shards * float")
    .Input("places: shards * int32")
    .Input("probes: shards * float")
    .Output("rows: float")
    .Output("probe: float")
    .CARLS_OPTIONS_ATTRS.Attr("width: int >= 1")
    .Attr("shards: int >= 1")
    .SetShapeFn(Shapes(OfRank<2>, kScalar));

CARLS_KERNEL(CarlsStitch, OptionsOp) {
  const auto width = Attr<int64_t>(def(), "width");
  const int64_t size = call.ReadScalar<int64_t>(0, "size");
  Raise(CheckRange("width", width, 1, kMaxDim));
  const auto rows = call.Output<float>(0, {size, width});
  std::fill(rows.begin(), rows.end(), 0.0f);
  const int shards = call.input_count() / 3;
  for (int shard = 1; shard <= shards; ++shard) {
    const auto places = call.Values<int32_t>(shards + shard);
    const auto part = call.Values(shard, "A part", places.size() * width);
    for (size_t i = 0; i < places.size(); ++i) {
      Raise(CheckRange("A place", places[i], 0, size - 1));
      std::copy_n(&part[i * width], width, &rows[places[i] * width]);
    }
  }
  call.OutputScalars(1, 0.0f);
}

// Stored graphs pass a table's anchor to its shards through this.
REGISTER_OP("CarlsFanOut")
    .Input("anchor: float")
    .Output("copy: float")
    .CARLS_OPTIONS_ATTRS.SetShapeFn(Shapes(kScalar));

CARLS_KERNEL(CarlsFanOut, OptionsOp) { call.OutputScalars(0, 0.0f); }

// Fails where CarlsAssign would, before any shard has changed.
REGISTER_OP("CarlsCheckAssignment")
    .Input("keys: key_type")
    .Input("values: float")
    .Input("counts: int64")
    .Input("slots: float")
    .Input("first_slot: int64")
    .CARLS_OPTIONS_ATTRS.Attr("key_type: {string, int64}")
    .SetIsStateful()
    .SetShapeFn(Shapes());

CARLS_KERNEL(CarlsCheckAssignment, OptionsOp) {
  const auto checked = call.arguments().ReadAssignment(call.AssignmentOf(0));
  Raise(CheckAssignment(checked.assignment, call.options()).status());
}

// See MergeBest. The inputs are `[shards, ..., k]`, and the output `[..., k]`.
REGISTER_OP("CarlsMergeBest")
    .Input("keys: key_type")
    .Input("ranks: T")
    .Attr("T: {float, double}")
    .Output("places: int64")
    .CARLS_OPTIONS_ATTRS.Attr("key_type: {string, int64}")
    .SetShapeFn(Shapes([](InferenceContext* c) {
      ShapeHandle shape;
      Raise(c->Subshape(c->input(0), 1, &shape));
      return shape;
    }));

CARLS_KERNEL(CarlsMergeBest, OptionsOp) {
  const auto keys = call.ReadKeys(0);
  const Shape shape = call.shape(0);
  if (shape.size() < 2 || shape[0] == 0)
    Refuse("keys has shape ", ShapeText(shape),
           ", but must be [shards, ..., k].");
  const auto places = call.Output<int64_t>(0, {shape.begin() + 1, shape.end()});
  if (places.empty()) return;
  std::vector<double> ranks;
  if (call.input(1).dtype() == tf::DT_FLOAT) {
    const ScopedFloatMode keep_denormals(FE_DFL_ENV);
    const auto scores = call.Values(1, "ranks", keys.size());
    ranks.assign(scores.begin(), scores.end());
  }
  MergeBest(
      call.options(), keys.span(),
      ranks.empty() ? call.Values<double>(1, "ranks", keys.size()) : ranks,
      shape.back(), places, call.threads());
}

}  // namespace
}  // namespace carls
