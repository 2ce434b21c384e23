#pragma once

#include <vector>

#include "kernels/service/transport.h"

namespace carls {

// Both versions of gRPC's server reflection, which TensorFlow's gRPC lacks.
std::vector<Method> ReflectionMethods();

}  // namespace carls
