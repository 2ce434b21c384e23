// Ops that compute a sharded table's losses, from what its shards have sent.

#include "absl/algorithm/container.h"
#include "kernels/loss/example_loss.h"
#include "kernels/loss/loss_gradient.h"
#include "kernels/loss/shared_loss.h"
#include "kernels/ops/loss_arguments.h"
#include "kernels/shards/scores.h"

namespace carls {
namespace {

// As CarlsSampledLoss for shared negatives. `listed_rows` are those of `keys`,
// and `negative_rows` those of what CarlsChoose makes of the same offers.
CARLS_OP(CarlsFetchedLoss, OptionsOp,
         Inputs(kListed, "num_samples: int64", "inputs: float",
                "listed_rows: float", "negative_rows: float", "offset: float",
                "temperature: float", "offers: shards * uint8"),
         Outputs(kLoss, "memo: uint8"),
         Attrs(kDraw, kOptions, kObjective, kSimilarity, "shards: int >= 1"),
         Shapes(LossOf("inputs"), LeadingOf("inputs"), kVector)) {
  const PositivesInput input = ReadListed(call, ReadHardest(call));
  const Positives& positives = input.positives;
  const DrawRequest request = ReadDraw(call, positives);
  const Shape shape = call.ReadRows("inputs");
  CheckMemory(4.0 * positives.examples() * request.num_samples, "This loss");
  Sample sample = ChooseFromOffers(call, request, positives);

  const size_t dim = call.options().width();
  const auto listed = call.Values("listed_rows");
  const auto negatives = call.Values("negative_rows");
  if (listed.size() != positives.lists.keys.size() * dim ||
      negatives.size() != sample.negatives.size() * dim ||
      !request.sampler.shared)
    Refuse("The rows do not come from this draw.");
  sample.values = Buffer<float>(positives.keys.size() * dim + negatives.size());
  float* next = sample.values.data();
  for (size_t source : positives.sources)
    next = std::copy_n(&listed[source * dim], dim, next);
  absl::c_copy(negatives, next);
  SharedLoss(
      sample, {},
      {input.ReadExamples(call), OutputLoss(call, shape), call.MemoOutput(2)},
      request, ReadObjective(call), call.threads());
}

CARLS_OP(CarlsFetchedLossGradient, OptionsOp,
         Inputs("inputs: float", "listed_rows: float", "negative_rows: float",
                "memo: uint8", "upstream: float"),
         Outputs("to_inputs: float", "to_listed_rows: float",
                 "to_negative_rows: float", "to_offset: float",
                 "to_temperature: float"),
         Attrs(kOptions),
         Shapes(AsInput("inputs"), AsInput("listed_rows"),
                AsInput("negative_rows"), kScalar)) {
  const float to_offset = FetchedRowsGradient(
      call.options(),
      {call.Bytes("memo"), call.Values("inputs"), call.Values("upstream"),
       call.OutputLike(0, "inputs"), call.Output<float>(4, {})[0], nullptr},
      call.OutputLike(1, "listed_rows"), call.OutputLike(2, "negative_rows"),
      call.threads());
  call.OutputScalars(3, to_offset);
}

// See Pairs.
const Specs kPairs = {"inputs: float", "rows: float", "temperature: float",
                      "examples: int32", "places: int32"};

Pairs ReadPairs(const Tensors& call) {
  call.ReadRows("inputs");
  call.ReadRows("rows");
  const size_t dim = call.options().width();
  Pairs pairs = {
      {call.Values("inputs"), dim, call.ReadSimilarity(), call.threads()},
      call.Values("rows"),
      call.Values<int32_t>("examples"),
      call.Values<int32_t>("places")};
  pairs.Check();
  return pairs;
}

// `beside` is not read: a shard there makes the op run on its task.
CARLS_OP(CarlsPairScores, OptionsOp,
         Inputs(kPairs, "beside: shards * resource"), Outputs("scores: float"),
         Attrs(kOptions, kSimilarity, "shards: int >= 0"),
         Shapes(AsInput("examples"))) {
  ScorePairs(ReadPairs(call), call.OutputLike(0, "examples"), call.threads());
}

CARLS_OP(CarlsPairScoresGradient, OptionsOp,
         Inputs(kPairs, "upstream: float", "beside: shards * resource"),
         Outputs("to_inputs: float", "to_rows: float", "to_temperature: float"),
         Attrs(kOptions, kSimilarity, "shards: int >= 0"),
         Shapes(AsInput("inputs"), AsInput("rows"), kScalar)) {
  const Pairs pairs = ReadPairs(call);
  call.OutputScalars<float>(
      2,
      PairGradients(pairs, call.Values("upstream", pairs.places.size()),
                    {call.OutputLike(0, "inputs"), call.OutputLike(1, "rows")},
                    call.threads()));
}

// See LossOfScores. The negatives are `[examples, width]`. `examples` is
// CarlsListPositives's, and serves the gradient function alone.
CARLS_OP(CarlsScoreLoss, OptionsOp,
         Inputs("positive_scores: float", "negative_scores: float",
                "offset: float", "positive_log_counts: float",
                "negative_log_counts: float", kListed, "examples: int32",
                "num_samples: int64", "table_size: int64"),
         Outputs(kLoss, "positive_slopes: float", "negative_slopes: float",
                 "offset_slopes: float"),
         Attrs(kOptions, kObjective, kKeyType,
               "with_replacement: bool = false"),
         Shapes(LossOf("negative_scores"), LeadingOf("negative_scores"),
                AsInput("positive_scores"), AsInput("negative_scores"),
                LeadingOf("negative_scores"))) {
  const PositivesInput lists = ReadListed(call, ReadHardest(call));
  const int64_t examples = lists.positives.examples();
  const size_t own = lists.positives.keys.size();
  const auto [negatives, shape] = call.ArrayOf("negative_scores");
  if (shape.size() != 2 || shape[0] != examples)
    Refuse("negative_scores has shape ", ShapeText(shape), ", but must have ",
           examples, " rows.");
  // The scores turn into their slopes.
  const auto to_positives = call.OutputLike(2, "positive_scores"),
             to_negatives = call.OutputLike(3, "negative_scores");
  absl::c_copy(call.Values("positive_scores", own), to_positives.begin());
  absl::c_copy(negatives, to_negatives.begin());
  const Redraws redraws = call.Attr<bool>("with_replacement")
                              ? Redraws::kPerExample
                              : Redraws::kNone;
  LossOfScores(
      {to_positives, call.Values("positive_log_counts", own), to_negatives,
       call.Values("negative_log_counts", to_negatives.size()),
       call.Output<float>(4, {examples})},
      lists.positives,
      ExampleLoss(ReadObjective(call), redraws, call.ReadCount("num_samples"),
                  call.ReadScalar<int64_t>("table_size")),
      OutputLoss(call, lists.shape));
}

}  // namespace
}  // namespace carls
