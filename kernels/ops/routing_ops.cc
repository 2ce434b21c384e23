// Ops that divide a call among a table's shards, and join their answers.

#include <algorithm>
#include <vector>

#include "kernels/base/threads.h"
#include "kernels/ops/tensors.h"
#include "kernels/shards/scores.h"

namespace carls {
namespace {

// For each shard, its keys and their places among all. Padding goes nowhere.
CARLS_OP(CarlsRoute, OptionsOp, Inputs(kKeys),
         Outputs("parts: shards * key_type", "places: shards * int32"),
         Attrs(kOptions, kKeyType, "shards: int >= 1"), Shapes(kVector)) {
  const auto keys = call.ReadKeys();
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
CARLS_OP(CarlsStitch, OptionsOp,
         Inputs("size: int64", "parts: shards * float",
                "places: shards * int32", "probes: shards * float"),
         Outputs("rows: float", "probe: float"),
         Attrs(kOptions, "width: int >= 1", "shards: int >= 1"),
         Shapes(OfRank<2>, kScalar)) {
  const auto width = call.Attr<int64_t>("width");
  const int64_t size = call.ReadScalar<int64_t>("size");
  CheckRange("width", width, 1, kMaxDim + 1);
  const auto rows = call.Output<float>(0, {size, width});
  std::fill(rows.begin(), rows.end(), 0.0f);
  const size_t shards = call.Attr<int>("shards");
  for (size_t shard = 0; shard < shards; ++shard) {
    const auto places = call.Values<int32_t>({"places", shard});
    const auto part = call.Values({"parts", shard}, places.size() * width);
    for (size_t i = 0; i < places.size(); ++i) {
      CheckRange("A place", places[i], 0, size - 1);
      std::copy_n(&part[i * width], width, &rows[places[i] * width]);
    }
  }
  call.OutputScalars(1, 0.0f);
}

// Stored graphs pass a table's anchor to its shards through this.
CARLS_OP(CarlsFanOut, OptionsOp, Inputs("anchor: float"),
         Outputs("copy: float"), Attrs(kOptions), Shapes(kScalar)) {
  call.OutputScalars(0, 0.0f);
}

// Fails where CarlsAssign would, before any shard has changed.
CARLS_OP(CarlsCheckAssignment, OptionsOp, Inputs(kAssignment),
         Attrs(kOptions, kKeyType, "biased: bool = false"), Stateful) {
  const auto checked = call.arguments().ReadAssignment(call.ReadAssignment());
  CheckAssignment(checked.assignment, call.options());
}

ShapeHandle OfOneShard(InferenceContext* c) {
  ShapeHandle shape;
  Raise(c->Subshape(c->input(0), 1, &shape));
  return shape;
}

// See MergeBest. The inputs are `[shards, ..., k]`, and the output `[..., k]`.
CARLS_OP(CarlsMergeBest, OptionsOp, Inputs(kKeys, "ranks: T"),
         Outputs("places: int64"),
         Attrs("T: {float, double}", kOptions, kKeyType), Shapes(OfOneShard)) {
  const auto keys = call.ReadKeys();
  const Shape shape = call.shape("keys");
  if (shape.size() < 2 || shape[0] == 0)
    Refuse("keys has shape ", ShapeText(shape),
           ", but must be [shards, ..., k].");
  const auto places = call.Output<int64_t>(0, {shape.begin() + 1, shape.end()});
  if (places.empty()) return;
  std::vector<double> ranks;
  if (call.tensor("ranks").dtype() == tf::DT_FLOAT) {
    const ScopedFloatMode keep_denormals(FE_DFL_ENV);
    const auto scores = call.Values("ranks", keys.size());
    ranks.assign(scores.begin(), scores.end());
  }
  MergeBest(call.options(), keys.span(),
            ranks.empty() ? call.Values<double>("ranks", keys.size()) : ranks,
            shape.back(), places, call.threads());
}

}  // namespace
}  // namespace carls
