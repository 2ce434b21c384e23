#pragma once

#include <vector>

#include "kernels/base/threads.h"
#include "kernels/server/call_tally.h"
#include "kernels/server/catalog.h"
#include "kernels/service/transport.h"

namespace carls {

// The handler of each method of the service. The arguments must outlive them.
std::vector<Method> ServiceMethods(Catalog& catalog, CallTally& tally,
                                   const Threads& threads);

}  // namespace carls
