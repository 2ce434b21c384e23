// Ops for negatives that are scored elsewhere, as by an item tower.

#include "kernels/base/status.h"
#include "kernels/model/draw.h"
#include "kernels/model/keys.h"
#include "kernels/model/options.h"
#include "kernels/model/positives.h"
#include "kernels/ops/table_op.h"
#include "kernels/ops/tensors.h"
#include "kernels/store/calls.h"
#include "tensorflow/core/framework/common_shape_fns.h"

namespace carls {
namespace {

class SamplerOp : public TableOp {
 public:
  explicit SamplerOp(tf::OpKernelConstruction* context) : TableOp(context) {
    OP_REQUIRES_VALUE(sampler_, context, SamplerAttr(context));
  }

 protected:
  Sampler sampler_;
};

REGISTER_OP("CarlsSampleNegatives")
    .Input("table: resource")
    .Input("n: int64")
    .Output("keys: key_type")
    .Output("log_expected_counts: float")
    .Attr("key_type: {string, int64}")
    .Attr("sampler: string")
    .SetShapeFn([](InferenceContext* c) {
      CARLS_ASSIGN_OR_RETURN(const ShapeHandle shape,
                             AppendCount(c, c->Scalar(), 1));
      c->set_output(0, shape);
      c->set_output(1, shape);
      return absl::OkStatus();
    });

class SampleNegativesOp : public SamplerOp {
  using SamplerOp::SamplerOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const int64_t n, call.ReadCount(1, "n"));
    CARLS_ASSIGN_OR_RETURN(const KeyOutput keys, call.OutputKeys(0, {}, {n}));
    CARLS_ASSIGN_OR_RETURN(const auto log_counts,
                           call.Output<float>(1, {}, {n}));
    // The shared negatives of an empty batch.
    DrawRequest request = {sampler_, static_cast<size_t>(n), false};
    request.sampler.shared = true;
    const Key padding = call.options().padding_key;
    const Positives none({{}, {0}}, padding);
    calls::DrawSample draw = {request, &none, {true, false}};
    CARLS_RETURN_IF_ERROR(call.Run(draw));
    const Sample& sample = draw.sample;
    for (int64_t i = 0; i < n; ++i) {
      const int32_t place = sample.slots[i];
      keys(i, place == Sample::kVoid ? padding : sample.keys.keys()[place]);
      log_counts[i] = sample.log_counts[i];
    }
    return absl::OkStatus();
  }
};
CARLS_REGISTER_KERNEL("CarlsSampleNegatives", SampleNegativesOp);

// See calls::Weigh.
REGISTER_OP("CarlsWeigh")
    .Input("table: resource")
    .Input("keys: key_type")
    .Output("weights: double")
    .Output("total: double")
    .Attr("key_type: {string, int64}")
    .Attr("sampler: string")
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->input(1));
      c->set_output(1, c->Scalar());
      return absl::OkStatus();
    });

class WeighOp : public SamplerOp {
  using SamplerOp::SamplerOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto keys, call.ReadKeys(1, "keys"));
    CARLS_ASSIGN_OR_RETURN(const auto weights,
                           call.Output<double>(0, call.input(1).shape()));
    calls::Weigh weigh = {sampler_, keys, weights};
    CARLS_RETURN_IF_ERROR(call.Run(weigh));
    return call.OutputScalar(1, weigh.total);
  }
};
CARLS_REGISTER_KERNEL("CarlsWeigh", WeighOp);

}  // namespace
}  // namespace carls
