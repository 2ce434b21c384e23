// Turns serialized protos into checked options. Defaults are Python's to fill
// in: a choice that is left open here is an error.
#pragma once

#include "absl/status/statusor.h"
#include "generated/protos.h"
#include "kernels/model/initializer.h"
#include "kernels/model/options.h"

namespace carls {

// From a DynamicEmbeddingConfig.
absl::StatusOr<TableOptions> ParseTableOptions(absl::string_view bytes);
// From an EmbeddingInitializer.
absl::StatusOr<Initializer> ParseInitializer(absl::string_view bytes);
// From a GradientDescentConfig.
absl::StatusOr<Optimizer> ParseOptimizer(absl::string_view bytes);
// From a NegativeSamplerConfig.
absl::StatusOr<Sampler> ParseSampler(absl::string_view bytes);
absl::StatusOr<Sampler> ReadSampler(const pb::NegativeSamplerConfig& proto);
pb::NegativeSamplerConfig WriteSampler(const Sampler& sampler);

}  // namespace carls
