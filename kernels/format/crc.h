#pragma once

#include "absl/crc/crc32c.h"
#include "absl/strings/string_view.h"

namespace carls {

// absl::ExtendCrc32c, with the CPU's instruction for it. TensorFlow compiles
// Abseil without that, and its checksums would be a third of a load.
absl::crc32c_t ExtendCrc(absl::crc32c_t sum, absl::string_view bytes);

}  // namespace carls
