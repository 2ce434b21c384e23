// How the larger calls and their values travel in service.proto. Client and
// server share one description of each; see Codec.
#pragma once

#include <optional>

#include "kernels/service/codec.h"
#include "kernels/store/calls.h"

namespace carls {

// Of a search or a score.
template <class Request>
void CarrySimilarity(Codec& codec, std::optional<bool>& cosine,
                     Request& request) {
  if (codec.writing()) {
    request.own_similarity = !cosine;
    request.cosine = cosine.value_or(false);
  } else if (codec.reading()) {
    cosine =
        request.own_similarity ? std::nullopt : std::optional(request.cosine);
  }
}

void Carry(Codec& codec, Stats& stats, pb::TableInfo& info);
void Carry(Codec& codec, Sampler& sampler, pb::NegativeSamplerConfig& field);
void Carry(Codec& codec, Batch& batch, pb::LossRequest& request);
void Carry(Codec& codec, calls::PerExampleLoss& call, pb::LossRequest& request);
void Carry(Codec& codec, SearchRequest& search, pb::SearchRequest& request);
void Carry(Codec& codec, calls::Assign& call, pb::AssignRequest& request);
void Carry(Codec& codec, calls::DrawSample& call, pb::DrawRequest& request);
void Carry(Codec& codec, calls::DrawSample& call, pb::Sample& reply);
void Carry(Codec& codec, calls::CopyRows& call, pb::Sample& reply);
// What is read has yet to pass Gradient::CheckAndMeasure.
void Carry(Codec& codec, Gradient& gradient, pb::ApplyRequest& request);
void Carry(Codec& codec, StepReport& report, pb::ApplyReply& reply);
void Carry(Codec& codec, calls::Save& call, pb::SaveRequest& request);

}  // namespace carls
