// Makes one draw of the shards' own. See sampling/sampler.h.
#pragma once

#include "kernels/model/draw.h"
#include "kernels/model/positives.h"

namespace carls {

// The result has keys but no values. Its references hold only their own place.
Sample Choose(absl::Span<const absl::string_view> offers, KeyType key_type,
              const DrawRequest& request, const Positives& positives);

}  // namespace carls
