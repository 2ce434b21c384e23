// Comes before every file that is compiled for a sanitizer.
#pragma once

#include "absl/base/options.h"

// Has spans, among others, check their indices.
#undef ABSL_OPTION_HARDENED
#define ABSL_OPTION_HARDENED 1

#include "absl/base/config.h"

// Abseil's library is inside TensorFlow's, which no sanitizer has seen. Its
// headers must lay out hash tables and cords as they did for that build.
#undef ABSL_HAVE_ADDRESS_SANITIZER
#undef ABSL_HAVE_LEAK_SANITIZER
#undef ABSL_HAVE_THREAD_SANITIZER
