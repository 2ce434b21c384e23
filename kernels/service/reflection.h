#ifndef CARLS_KERNELS_SERVICE_REFLECTION_H_
#define CARLS_KERNELS_SERVICE_REFLECTION_H_

#include <vector>

#include "kernels/service/transport.h"

namespace carls {

// Both versions of gRPC's server reflection, which TensorFlow's gRPC lacks.
std::vector<Method> ReflectionMethods();

}  // namespace carls

#endif  // CARLS_KERNELS_SERVICE_REFLECTION_H_
