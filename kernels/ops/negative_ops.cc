// Ops for negatives that are scored elsewhere, as by an item tower.

#include "kernels/ops/table_op.h"

namespace carls {
namespace {

struct SamplerOp : TableOp {
  using TableOp::TableOp;
  const Sampler sampler = SamplerAttr(def());
};

CARLS_TABLE_OP("CarlsSampleNegatives")
    .Input("n: int64")
    .Output("keys: key_type")
    .Output("log_expected_counts: float")
    .Attr("key_type: {string, int64}")
    .Attr("sampler: string")
    .SetShapeFn(Shapes(SizedBy(1)));

CARLS_KERNEL(CarlsSampleNegatives, SamplerOp) {
  // The shared negatives of an empty batch.
  DrawRequest request = {sampler, 0, false};
  request.num_samples = call.ReadCount(1, "n");
  request.sampler.shared = true;
  const Key padding = call.options().padding_key;
  const Positives none({{}, {0}}, padding);
  calls::DrawSample draw = {request, &none, {true, false}};
  call.Run(draw);
  std::vector<Key> keys;
  for (int32_t place : draw.sample.slots)
    keys.push_back(place == Sample::kVoid ? padding
                                          : draw.sample.keys.keys()[place]);
  call.OutputKeyList(0, keys);
  call.OutputCopy<float>(1, draw.sample.log_counts.span());
}

// See calls::Weigh.
CARLS_KEYS_OP("CarlsWeigh")
    .Output("weights: double")
    .Output("total: double")
    .Attr("sampler: string")
    .SetShapeFn(Shapes(AsInput(1), kScalar));

CARLS_KERNEL(CarlsWeigh, SamplerOp) {
  const auto keys = call.ReadKeys(1);
  calls::Weigh weigh = {sampler, keys.span(),
                        call.Output<double>(0, call.shape(1))};
  call.Run(weigh);
  call.OutputScalars(1, weigh.total);
}

}  // namespace
}  // namespace carls
