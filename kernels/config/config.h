// Turns serialized protos into checked options. Defaults are Python's to fill
// in: a choice that is left open here is an error.
#pragma once

#include "generated/protos.h"
#include "kernels/format/file_header.h"
#include "kernels/format/records.h"
#include "kernels/model/options.h"

namespace carls {

// From a DynamicEmbeddingConfig.
TableOptions ParseTableOptions(absl::string_view bytes);
// From an EmbeddingInitializer.
Initializer ParseInitializer(absl::string_view bytes);
// From a GradientDescentConfig.
Optimizer ParseOptimizer(absl::string_view bytes);
// From a NegativeSamplerConfig.
Sampler ParseSampler(absl::string_view bytes);
Sampler ReadSampler(const pb::NegativeSamplerConfig& proto);
pb::NegativeSamplerConfig WriteSampler(const Sampler& sampler);

// The options of the table that wrote `header`. DataLoss if no table has that
// name and config.
TableOptions SavedOptions(const ByteSource& source, const FileHeader& header);

// The options of a table that only follows the saves of one with `trained`. It
// keeps nothing that training alone needs.
TableOptions ServingOptions(const TableOptions& trained);

}  // namespace carls
