// Chooses the instruction sets that the kernels are compiled for. Include it
// before any Highway header.
#pragma once

#include "kernels/simd/instruction_set.h"

// The x86 sets here add nothing that we use to their neighbours. Vectors of
// unknown length cannot form the arrays that hold our register tiles.
#define HWY_DISABLED_TARGETS                                          \
  (HWY_SSSE3 | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | HWY_SVE | \
   HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_NEON_BF16 | HWY_RVV)

// A header declares a kernel as a pointer to a function. This defines it, and
// keeps it pointing to the function of that name for the set in use.
#define CARLS_DISPATCH(name) \
  HWY_EXPORT(name);          \
  decltype(name) name;       \
  const Binding k##name##Binding([] { name = HWY_DYNAMIC_POINTER(name); })
