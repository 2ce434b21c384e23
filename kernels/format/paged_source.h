#pragma once

#include "kernels/format/records.h"

namespace carls {

// A sequential source over one where each read is costly. It reads `inner` in
// large pages, each once as long as its own reader steps back by less than one.
std::unique_ptr<ByteSource> InPages(std::unique_ptr<ByteSource> inner);

}  // namespace carls
