#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/format/records.h"
#include "kernels/store/calls.h"

namespace carls {

// The saves of a series, as calls::Restore takes them.
struct Chain {
  std::unique_ptr<ByteSource> source;
  std::vector<calls::Restore::Link> links;
};

// Only the file that is being read is open, so there may be any number.
absl::StatusOr<Chain> OpenChain(const std::vector<std::string>& paths);

}  // namespace carls
