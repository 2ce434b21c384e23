// The sampled losses and their gradients. The forward ops' `anchor`, `probe`
// and `table_id` and the gradient ops' `order` are explained in row_ops.cc.

#include "kernels/client/forward.h"
#include "kernels/loss/loss_gradient.h"
#include "kernels/ops/loss_arguments.h"
#include "kernels/ops/table_op.h"

namespace carls {
namespace {

CARLS_OP(CarlsSampledLoss, SamplingOp,
         Inputs(kTable, "anchor: float", kExamples, "num_samples: int64",
                "offset: float", "temperature: float", kTicket),
         Outputs(kLoss, "memo: uint8", "probe: float"),
         Attrs(kKeyType, "sampler: string", kSimilarity, kObjective,
               "train: bool", "table_id: string", "inference: bool = false",
               kTicketCount),
         Shapes(LossOf("inputs"), LeadingOf("inputs"), kVector, kScalar)) {
  const PositivesInput input = ReadPositives(call, ReadHardest(call));
  const DrawRequest request = {sampler, call.ReadCount("num_samples"), false,
                               call.Attr<bool>("inference")};
  call.OutputScalars(3, 0.0f);
  SampledLoss(call.client(),
              {input.ReadExamples(call), OutputLoss(call, input.shape),
               call.MemoOutput(2)},
              request, ReadObjective(call), call.threads());
}

const ShapeRule kSlotsShape = Joined(LeadingOf("inputs"), SizedBy(5));

ShapeHandle WeightsShape(InferenceContext* c) {
  return Attr<bool>(c, "with_weights") ? RowsIn(kSlotsShape)(c)
                                       : c->Vector(int64_t{0});
}

// `weights` is empty without `with_weights`.
CARLS_OP(CarlsSampledLogits, SamplingOp,
         Inputs(kTable, "anchor: float", kExamples, "num_samples: int64",
                "temperature: float", kTicket),
         Outputs("logits: float", "labels: float", "keys: key_type",
                 "mask: float", "log_expected_counts: float", "weights: float",
                 "memo: uint8"),
         Attrs(kKeyType, "dim: int", "sampler: string", kSimilarity,
               "with_weights: bool", "train: bool", "table_id: string",
               kTicketCount),
         Shapes(kSlotsShape, kSlotsShape, kSlotsShape, LeadingOf("inputs"),
                kSlotsShape, WeightsShape, kVector)) {
  const PositivesInput input = ReadPositives(call);
  const size_t width = call.ReadCount("num_samples");
  const int64_t dim = call.options().width();
  const bool with_weights = call.Attr<bool>("with_weights");
  // Three outputs, the memo's places and the draw, at four bytes each.
  const double slot_bytes = 24 + call.KeyBytes() + (with_weights ? 4 * dim : 0);
  CheckMemory(slot_bytes * ElementCount(input.shape) * width,
              absl::StrCat("The result for num_samples = ", width));
  const Shape slots = WithAxis(input.shape, width);
  const auto floats = [&](int index, const Shape& shape) {
    return call.Output<float>(index, shape).data();
  };
  float* weights = floats(5, with_weights ? WithAxis(slots, dim) : Shape{0});
  SampledLogits(call.client(), input.ReadExamples(call), {sampler, width, true},
                {floats(0, slots), floats(1, slots), call.OutputKeys(2, slots),
                 floats(3, input.shape), floats(4, slots),
                 with_weights ? weights : nullptr, call.MemoOutput(6)},
                call.threads());
}

const Specs kBackwardInputs = {"order: resource", "memo: uint8",
                               "inputs: float", "upstream: float",
                               "loss_scale: float"};
const Specs kBackwardOutputs = {"inputs_gradient: float",
                                "anchor_gradient: float",
                                "temperature_gradient: float"};

// A backward pass that gives the inputs their gradient and, with `train`,
// queues that of the rows.
void RunBackward(const Call& call,
                 absl::FunctionRef<void(const Backward&)> compute) {
  const bool train = call.Attr<bool>("train");
  Gradient rows;
  compute({call.Bytes("memo"), call.Values("inputs"), call.Values("upstream"),
           call.OutputLike(0, "inputs"), call.Output<float>(2, {})[0],
           train ? &rows : nullptr});
  call.OutputScalars(1, train ? call.Queue(std::move(rows)) : 0.0f);
}

CARLS_OP(CarlsSampledLossGradient, TableOp,
         Inputs(kTable, kBackwardInputs, kGradientInputs),
         Outputs(kBackwardOutputs, "offset_gradient: float"),
         Attrs("train: bool", kGradientAttrs),
         Shapes(AsInput("inputs"), kScalar)) {
  RunBackward(call, [&](const Backward& pass) {
    call.OutputScalars(
        3, SampledLossGradient(call.options(), pass, call.threads()));
  });
}

CARLS_OP(CarlsSampledLogitsGradient, TableOp,
         Inputs(kTable, kBackwardInputs, "weights_upstream: float",
                kGradientInputs),
         Outputs(kBackwardOutputs), Attrs("train: bool", kGradientAttrs),
         Shapes(AsInput("inputs"), kScalar)) {
  RunBackward(call, [&](const Backward& pass) {
    SampledLogitsGradient(call.options(), pass, call.Values("weights_upstream"),
                          call.threads());
  });
}

// Adds the positives of a draw, but only if that draw's arguments are good.
CARLS_OP(CarlsAddPositives, TableOp,
         Inputs(kTable, kExamples, "num_samples: int64"), Attrs(kKeyType)) {
  const PositivesInput input = ReadPositives(call);
  CheckSlots(input.positives, call.ReadCount("num_samples"));
  call.Run(calls::Add{input.positives.keys});
}

// For negatives that are scored elsewhere, as by an item tower.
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
