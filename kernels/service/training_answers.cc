// The answers that draw, compute losses and take steps.

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

#include "kernels/config/config.h"
#include "kernels/service/answers.h"
#include "kernels/table/limits.h"

namespace carls::answers {

absl::Status Apply(const TableExchange& call) {
  const int64_t count = call.request.Int("count");
  CARLS_RETURN_IF_ERROR(CheckRange("count", count, 1, kMaxCount));
  std::vector<Gradient> step;
  for (int64_t i = 0; i < count; ++i) {
    CARLS_ASSIGN_OR_RETURN(const Proto request,
                           i == 0 ? call.request : call.Receive());
    CARLS_ASSIGN_OR_RETURN(
        Gradient gradient,
        ReadGradient(request, call.table.options(), call.threads));
    // Applying it takes about as much again.
    CARLS_RETURN_IF_ERROR(CheckMemory(2.0 * gradient.bytes(), "This step"));
    gradient.exchange =
        request.Has("sequence") ? request.Int("sequence") : INT64_MAX;
    step.push_back(std::move(gradient));
  }
  const float scale =
      call.request.Has("scale") ? call.request.Float("scale") : 1;
  CARLS_RETURN_IF_ERROR(CheckFinite("scale", scale));
  StepReport report;
  CARLS_RETURN_IF_ERROR(call.Change([&](int64_t last) {
    step.erase(std::remove_if(step.begin(), step.end(),
                              [&](const Gradient& gradient) {
                                return gradient.exchange <= last;
                              }),
               step.end());
    return call.store.Apply({absl::MakeSpan(step), scale,
                             call.request.Bool("report") ? &report : nullptr},
                            call.threads);
  }));
  Proto reply = call.NewReply();
  for (const auto& [field, part] : kReportFields)
    reply.SetCord(field, Give(std::move(report.*part)));
  return call.Send(reply);
}

absl::Status SetLearningRate(const TableExchange& call) {
  return call.Write([&] {
    return call.store.SetLearningRate(call.request.Float("learning_rate"),
                                      call.threads);
  });
}

absl::Status Weigh(const TableExchange& call) {
  CARLS_ASSIGN_OR_RETURN(const OwnedKeys keys, call.Keys());
  CARLS_ASSIGN_OR_RETURN(const Sampler sampler,
                         ReadSampler(call.request.Child("sampler")));
  Buffer<double> weights(keys.keys().size());
  CARLS_ASSIGN_OR_RETURN(
      const double total,
      call.store.Weigh(sampler, keys.keys(), weights.span(), call.threads));
  return call.Send(call.NewReply()
                       .SetCord("weights", Give(std::move(weights)))
                       .SetCord("total", CopyOf(BytesOf(&total))));
}

absl::Status DrawSample(const TableExchange& call, const Positives& positives) {
  CARLS_ASSIGN_OR_RETURN(const DrawRequest draw,
                         ReadDraw(call.request.Child("draw"), positives));
  CARLS_RETURN_IF_ERROR(
      CheckReply(8.0 * draw.Lists(positives) * draw.Width(positives) +
                 4.0 * positives.keys.size() * call.dim()));
  CARLS_ASSIGN_OR_RETURN(
      Sample sample,
      call.store.DrawSample(draw, positives,
                            {call.request.Bool("with_keys"),
                             !call.request.Bool("without_values")},
                            call.threads));
  const Proto reply = call.NewStampedReply();
  WriteSample(std::move(sample), call.key_type(), reply);
  return call.Send(reply);
}

absl::Status PerExampleLoss(const TableExchange& call, Batch batch) {
  const Positives& positives = batch.positives;
  CARLS_ASSIGN_OR_RETURN(const DrawRequest draw,
                         ReadDraw(call.request.Child("draw"), positives));
  if (draw.sampler.shared)
    return absl::InvalidArgumentError(
        "The sampler is shared, but must be per example.");
  CARLS_ASSIGN_OR_RETURN(const Objective objective,
                         ReadObjective(call.request));
  CARLS_RETURN_IF_ERROR(
      CheckReply(24.0 * positives.examples() * draw.num_samples +
                 4.0 * positives.keys.size() * call.dim()));
  const size_t count = positives.unmasked.size();
  const size_t slots = count * draw.num_samples;
  // In the order of kLossFields.
  Buffer<float> arrays[] = {
      Buffer<float>(count),
      Buffer<float>(count * call.dim()),
      Buffer<float>(count),
      Buffer<float>(positives.keys.size()),
      Buffer<float>(slots),
      Buffer<float>(batch.unit_rows ? positives.keys.size() * call.dim() : 0),
      Buffer<float>(batch.unit_rows ? slots : 0)};
  Buffer<RowRef> negatives(slots);
  LossParts parts = {{}, {}, {}, {}, {}, draw.num_samples, negatives.span()};
  for (size_t i = 0; i < std::size(arrays); ++i)
    parts.*kLossFields[i].second = arrays[i].span();
  CARLS_RETURN_IF_ERROR(
      call.store.PerExampleLoss(draw, objective, batch, parts, call.threads));
  Proto reply = call.NewStampedReply();
  for (size_t i = 0; i < std::size(arrays); ++i)
    reply.SetCord(kLossFields[i].first, Give(std::move(arrays[i])));
  return call.Send(reply.SetCord("negatives", Give(std::move(negatives))));
}

absl::Status ExactLoss(const TableExchange& call, Batch batch) {
  Buffer<float> losses(batch.positives.unmasked.size());
  CARLS_RETURN_IF_ERROR(
      call.store.ExactLoss(batch, losses.span(), call.threads));
  return call.Send(call.NewReply().SetCord("losses", Give(std::move(losses))));
}

}  // namespace carls::answers
