// Ops that divide a call among a table's shards, and join their answers.

#include <algorithm>
#include <vector>

#include "kernels/base/float_mode.h"
#include "kernels/base/limits.h"
#include "kernels/base/status.h"
#include "kernels/model/assignment.h"
#include "kernels/model/keys.h"
#include "kernels/model/shard.h"
#include "kernels/ops/tensors.h"
#include "kernels/shards/best.h"
#include "tensorflow/core/framework/common_shape_fns.h"

namespace carls {
namespace {

// For each shard, its keys and their places among all. Padding goes nowhere.
REGISTER_OP("CarlsRoute")
    .Input("keys: key_type")
    .Output("parts: shards * key_type")
    .Output("places: shards * int32")
    .CARLS_OPTIONS_ATTRS.Attr("key_type: {string, int64}")
    .Attr("shards: int >= 1")
    .SetShapeFn(VectorOutputs);

class RouteOp : public OptionsOp {
  using OptionsOp::OptionsOp;

  absl::Status Run(const Tensors& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto keys, call.ReadKeys(0, "keys"));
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
      CARLS_RETURN_IF_ERROR(call.OutputKeyList(shard, parts[shard]));
      CARLS_RETURN_IF_ERROR(
          call.OutputCopy<int32_t>(shards + shard, places[shard]));
    }
    return absl::OkStatus();
  }
};
CARLS_REGISTER_KERNEL("CarlsRoute", RouteOp);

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
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->UnknownShapeOfRank(2));
      c->set_output(1, c->Scalar());
      return absl::OkStatus();
    });

class StitchOp : public OptionsOp {
 public:
  explicit StitchOp(tf::OpKernelConstruction* context) : OptionsOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("width", &width_));
  }

 private:
  absl::Status Run(const Tensors& call) const override {
    CARLS_ASSIGN_OR_RETURN(const int64_t size,
                           call.ReadScalar<int64_t>(0, "size"));
    CARLS_RETURN_IF_ERROR(CheckRange("width", width_, 1, kMaxDim));
    CARLS_ASSIGN_OR_RETURN(const auto rows,
                           call.Output<float>(0, {}, {size, width_}));
    std::fill(rows.begin(), rows.end(), 0.0f);
    const int shards = call.input_count() / 3;
    for (int shard = 1; shard <= shards; ++shard) {
      const auto part = Values<float>(call.input(shard));
      const auto places = Values<int32_t>(call.input(shards + shard));
      CARLS_RETURN_IF_ERROR(
          call.CheckSize(shard, "A part", places.size() * width_));
      for (size_t i = 0; i < places.size(); ++i) {
        CARLS_RETURN_IF_ERROR(CheckRange("A place", places[i], 0, size - 1));
        std::copy_n(&part[i * width_], width_, &rows[places[i] * width_]);
      }
    }
    return call.OutputScalar(1, 0.0f);
  }

  int64_t width_;
};
CARLS_REGISTER_KERNEL("CarlsStitch", StitchOp);

// Stored graphs pass a table's anchor to its shards through this.
REGISTER_OP("CarlsFanOut")
    .Input("anchor: float")
    .Output("copy: float")
    .CARLS_OPTIONS_ATTRS.SetShapeFn(ScalarOutputs);

class FanOutOp : public OptionsOp {
  using OptionsOp::OptionsOp;

  absl::Status Run(const Tensors& call) const override {
    return call.OutputScalar(0, 0.0f);
  }
};
CARLS_REGISTER_KERNEL("CarlsFanOut", FanOutOp);

// Fails where CarlsAssign would, before any shard has changed.
REGISTER_OP("CarlsCheckAssignment")
    .Input("keys: key_type")
    .Input("values: float")
    .Input("counts: int64")
    .Input("slots: float")
    .Input("first_slot: int64")
    .CARLS_OPTIONS_ATTRS.Attr("key_type: {string, int64}")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::NoOutputs);

class CheckAssignmentOp : public OptionsOp {
  using OptionsOp::OptionsOp;

  absl::Status Run(const Tensors& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto keys, call.ReadKeys(0, "keys"));
    CARLS_ASSIGN_OR_RETURN(const Assignment assignment,
                           call.ReadAssignment(0, keys));
    return CheckAssignment(assignment, call.options()).status();
  }
};
CARLS_REGISTER_KERNEL("CarlsCheckAssignment", CheckAssignmentOp);

// See MergeBest. The inputs are `[shards, ..., k]`, and the output `[..., k]`.
REGISTER_OP("CarlsMergeBest")
    .Input("keys: key_type")
    .Input("ranks: T")
    .Attr("T: {float, double}")
    .Output("places: int64")
    .CARLS_OPTIONS_ATTRS.Attr("key_type: {string, int64}")
    .SetShapeFn([](InferenceContext* c) {
      ShapeHandle shape;
      CARLS_RETURN_IF_ERROR(c->Subshape(c->input(0), 1, &shape));
      c->set_output(0, shape);
      return absl::OkStatus();
    });

class MergeBestOp : public OptionsOp {
  using OptionsOp::OptionsOp;

  absl::Status Run(const Tensors& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto keys, call.ReadKeys(0, "keys"));
    CARLS_RETURN_IF_ERROR(call.CheckSize(1, "ranks", keys.size()));
    tf::TensorShape shape = call.input(0).shape();
    if (shape.dims() < 2 || shape.dim_size(0) == 0)
      return Invalid("keys has shape ", shape.DebugString(),
                     ", but must be [shards, ..., k].");
    shape.RemoveDim(0);
    CARLS_ASSIGN_OR_RETURN(const auto places, call.Output<int64_t>(0, shape));
    if (places.empty()) return absl::OkStatus();
    std::vector<double> ranks;
    if (call.input(1).dtype() == tf::DT_FLOAT) {
      const ScopedFloatMode keep_denormals(FE_DFL_ENV);
      const auto scores = Values<float>(call.input(1));
      ranks.assign(scores.begin(), scores.end());
    }
    MergeBest(call.options(), keys,
              ranks.empty() ? Values<double>(call.input(1)) : ranks,
              shape.dim_size(shape.dims() - 1), places, call.threads());
    return absl::OkStatus();
  }
};
CARLS_REGISTER_KERNEL("CarlsMergeBest", MergeBestOp);

}  // namespace
}  // namespace carls
