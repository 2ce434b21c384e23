#pragma once

#include <cfenv>

namespace carls {

// Sets this thread's rounding and handling of denormals for a scope.
// FE_DFL_ENV keeps denormals, which TensorFlow's threads flush to zero.
class ScopedFloatMode {
 public:
  explicit ScopedFloatMode(const std::fenv_t* mode) {
    std::fegetenv(&before_);
    std::fesetenv(mode);
  }
  ScopedFloatMode(const ScopedFloatMode&) = delete;
  ScopedFloatMode& operator=(const ScopedFloatMode&) = delete;
  ~ScopedFloatMode() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_;
};

}  // namespace carls
