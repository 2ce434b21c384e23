#pragma once

#include <vector>

#include "kernels/rows/instant.h"

namespace carls {

// Bytes cannot tell rows apart that share a large offset, or that have a few
// huge columns. So a row x is coded as (x - centre) / stretch, and a query q as
// q · stretch, which changes their product by q · centre. Most tables need
// neither.
struct Frame {
  // From a sample of the rows.
  static Frame Fit(const Instant& rows, bool wide_bands);

  // Whether rows coded in `old` would be told apart much worse than in this.
  bool Outdates(const Frame& old) const;

  // Whether a band takes rows of very different norms. The cosine has no use
  // for bands, and is served best by cells that go by direction alone.
  bool wide_bands = false;
  // Whether a band takes rows of about one bias.
  bool bias_bands = false;
  // Each is empty, or as long as a row.
  std::vector<float> centre;
  std::vector<float> stretch;  // Powers of two.
  double centre_norm = 0;
  // About how far a row is from the centre, once it is stretched.
  double scatter = 0;
};

}  // namespace carls
