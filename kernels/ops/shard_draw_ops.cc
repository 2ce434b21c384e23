// Ops that find the negatives of a loss among a table's shards.

#include <algorithm>

#include "kernels/loss/logits.h"
#include "kernels/ops/loss_arguments.h"
#include "kernels/ops/table_op.h"

namespace carls {
namespace {

// Checks a loss's arguments, and gives its positives as one list with each
// example's start. For each distinct positive, `sources` has its place in that
// list and `examples` its example.
CARLS_OP(CarlsListPositives, OptionsOp,
         Inputs(kExamples, "num_samples: int64", "temperature: float",
                "offset: float"),
         Outputs(kListed, "sources: int32", "examples: int32", "counts: int32"),
         Attrs(kOptions, kKeyType, "sampled: bool", "hardest: int = 0"),
         Shapes(kVector)) {
  const PositivesInput input = ReadPositives(call, ReadHardest(call));
  const Positives& positives = input.positives;
  const int64_t slots = call.ReadCount("num_samples");
  CheckPositive("temperature", call.ReadScalar("temperature"));
  CheckFinite("offset", call.ReadScalar("offset"));
  if (call.Attr<bool>("sampled")) CheckSlots(positives, slots);
  std::vector<int32_t> examples, counts;
  for (size_t i = 0; i < positives.examples(); ++i)
    examples.insert(examples.end(), counts.emplace_back(positives.count(i)), i);
  call.OutputKeyList(0, positives.lists.keys);
  call.OutputCopy<int64_t>(1, positives.lists.starts);
  call.OutputCopy<int32_t>(2, positives.sources);
  call.OutputCopy<int32_t>(3, examples);
  call.OutputCopy<int32_t>(4, counts);
}

CARLS_OP(CarlsOffer, TableOp, Inputs(kTable, kListed, "num_samples: int64"),
         Outputs("offer: uint8"), Attrs(kDraw), Shapes(kVector)) {
  const PositivesInput input = ReadListed(call);
  const Positives& positives = input.positives;
  const DrawRequest request = ReadDraw(call, positives);
  CheckMemory(80.0 * request.Lists(positives) * request.Width(positives),
              "This draw");
  call.local().DrawWithTimes(request, positives, call.MemoOutput(0),
                             call.threads());
}

void OutputTrained(const Tensors& call, const Positives& positives, bool shared,
                   const Sample& sample) {
  const auto trained =
      call.Output<bool>(1, {static_cast<int64_t>(sample.negatives.size())});
  std::fill(trained.begin(), trained.end(),
            shared && !positives.unmasked.empty());
  if (shared) return;
  for (size_t example : positives.unmasked) {
    for (int32_t place :
         sample.slots.span().subspan(example * sample.width, sample.width)) {
      if (place != Sample::kVoid) trained[place] = true;
    }
  }
}

// The draw of these offers. `negatives` are distinct, and `trained` says which
// of them an unmasked example has. A slot is a place in `negatives`, or -1.
// With `lay_out`, the slots are those of CarlsSampledLogits, and each is a
// place in `keys` followed by `negatives`.
CARLS_OP(CarlsChoose, OptionsOp,
         Inputs(kListed, "num_samples: int64", "offers: shards * uint8"),
         Outputs("negatives: key_type", "trained: bool",
                 "positive_log_counts: float", "slots: int32",
                 "log_counts: float", "table_size: int64"),
         Attrs(kDraw, kOptions, "shards: int >= 1", "lay_out: bool"),
         Shapes(kVector, kVector, kVector, OfRank<2>, OfRank<2>, kScalar)) {
  const bool lay_out = call.Attr<bool>("lay_out");
  const PositivesInput input = ReadListed(call);
  const Positives& positives = input.positives;
  const DrawRequest request = ReadDraw(call, positives);
  const Sample sample = ChooseFromOffers(call, request, positives);
  call.OutputKeyList(0, sample.keys.keys());
  OutputTrained(call, positives, request.sampler.shared, sample);
  call.OutputCopy<float>(2, sample.positive_log_counts.span());
  call.OutputScalars<int64_t>(5, sample.table_size);

  const int64_t count =
      lay_out ? positives.examples() : request.Lists(positives);
  const int64_t width = lay_out ? request.num_samples : sample.width;
  const auto slots = call.Output<int32_t>(3, {count, width});
  const auto log_counts = call.Output<float>(4, {count, width});
  if (!lay_out) {
    std::copy(sample.slots.begin(), sample.slots.end(), slots.begin());
    std::copy(sample.log_counts.begin(), sample.log_counts.end(),
              log_counts.begin());
    return;
  }
  for (int64_t i = 0; i < count; ++i)
    PlaceSlots(sample, positives, request.sampler.shared, i,
               slots.subspan(i * width, width), &log_counts[i * width]);
  const int32_t own = positives.keys.size();
  for (int32_t& place : slots) {
    if (place != Sample::kVoid)
      place = place < own ? positives.sources[place]
                          : place - own + positives.lists.keys.size();
  }
}

}  // namespace
}  // namespace carls
