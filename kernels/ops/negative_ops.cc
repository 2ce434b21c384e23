// Ops for negatives that are scored elsewhere, as by an item tower.

#include "kernels/ops/table_op.h"

namespace carls {
namespace {

CARLS_OP(CarlsSampleNegatives, SamplingOp, Inputs(kTable, "n: int64"),
         Outputs("keys: key_type", "log_expected_counts: float"),
         Attrs(kKeyType, "sampler: string"), Shapes(SizedBy(1))) {
  // The shared negatives of an empty batch.
  DrawRequest request = {sampler, call.ReadCount("n"), false};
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
CARLS_OP(CarlsWeigh, SamplingOp, Inputs(kTable, kKeys),
         Outputs("weights: double", "total: double"),
         Attrs(kKeyType, "sampler: string"), Shapes(AsInput("keys"), kScalar)) {
  const auto keys = call.ReadKeys();
  calls::Weigh weigh = {sampler, keys.span(),
                        call.Output<double>(0, call.shape("keys"))};
  call.Run(weigh);
  call.OutputScalars(1, weigh.total);
}

}  // namespace
}  // namespace carls
