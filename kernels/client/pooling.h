// The forward and backward passes of one table's features.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/types/span.h"
#include "kernels/client/client.h"
#include "kernels/model/feature.h"
#include "kernels/model/packed_arrays.h"

namespace carls {

// A row for each bag of one feature. Other features' may lie between them.
template <class Float>
struct BagRows {
  Float* operator[](size_t bag) const { return data + bag * stride; }

  Float* data;
  size_t count;
  size_t stride;
};

// Writes each feature's results, from a Pool of `bags`. They may take the place
// of the sums.
void FinishBags(const Bags& bags, const float* sums, size_t dim,
                absl::Span<const BagRows<float>> results,
                const Threads& threads);

struct PoolHeader {
  Origin origin;
  Unknown unknown;
  // Whether the gradient counts the keys and creates their rows.
  int32_t counted;
  uint32_t numbering = 0;
};

void WritePoolMemo(PoolHeader header, const Bags& bags, const KnownRows& known,
                   AllocateMemo allocate);

// What the backward pass is given for one feature.
struct FeatureGradient {
  BagRows<const float> upstream;
  Combiner combiner;
  // Room for the gradient of its weights, if that is wanted.
  std::optional<absl::Span<float>> to_weights;
};

// Returns the gradient of the rows. That of weights is by the rows as they are
// now, without the waiting step.
Gradient PoolGradient(Client& table, absl::string_view memo,
                      absl::Span<const FeatureGradient> features,
                      const Threads& threads);

}  // namespace carls
