// TensorFlow 2.21 ships Highway's headers, but not the two functions that its
// dispatch calls.
#ifdef CARLS_DEFINE_HIGHWAY_RUNTIME

#include <cstdint>

#include "hwy/targets.h"

namespace hwy {

int64_t SupportedTargets() {
  int64_t targets = HWY_STATIC_TARGET;
#if HWY_ARCH_X86_64
#define HAS __builtin_cpu_supports
  __builtin_cpu_init();
  if (!(HAS("ssse3") && HAS("sse4.1") && HAS("sse4.2") && HAS("pclmul") &&
        HAS("aes"))) {
    return targets;
  }
  targets |= HWY_SSE4;
  if (!(HAS("avx2") && HAS("bmi") && HAS("bmi2") && HAS("fma") &&
        HAS("f16c"))) {
    return targets;
  }
  targets |= HWY_AVX2;
  if (!(HAS("avx512f") && HAS("avx512cd") && HAS("avx512vl") &&
        HAS("avx512dq") && HAS("avx512bw"))) {
    return targets;
  }
  targets |= HWY_AVX3;
  if (HAS("vpclmulqdq") && HAS("avx512vbmi") && HAS("avx512vbmi2") &&
      HAS("vaes") && HAS("avx512vnni") && HAS("avx512bitalg") &&
      HAS("avx512vpopcntdq") && HAS("gfni")) {
    targets |= HWY_AVX3_DL;
  }
#undef HAS
#endif
  return targets;
}

ChosenTarget& GetChosenTarget() {
  static ChosenTarget chosen;
  return chosen;
}

}  // namespace hwy

#endif
