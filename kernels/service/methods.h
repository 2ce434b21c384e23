#ifndef CARLS_KERNELS_SERVICE_METHODS_H_
#define CARLS_KERNELS_SERVICE_METHODS_H_

#include <vector>

#include "kernels/service/catalog.h"
#include "kernels/service/transport.h"

namespace carls {

// The answer to each method of the service. The arguments must outlive them.
std::vector<Method> ServiceMethods(Catalog& catalog, const Threads& threads);

}  // namespace carls

#endif  // CARLS_KERNELS_SERVICE_METHODS_H_
