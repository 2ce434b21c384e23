// The table and its clients throw the status of a call that fails. What lies
// below them returns it.
#pragma once

#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "kernels/io/guarded.h"

namespace carls {

struct Failure {
  absl::Status status;
};

inline void Raise(absl::Status status) {
  if (!status.ok()) throw Failure{std::move(status)};
}

template <class T>
T ValueOf(absl::StatusOr<T> result) {
  Raise(result.status());
  return *std::move(result);
}

// For a bad argument.
template <class... Parts>
[[noreturn]] void Refuse(const Parts&... parts) {
  throw Failure{absl::InvalidArgumentError(absl::StrCat(parts...))};
}

// Runs `body` as Guarded does. This is the way back, for a framework or for a
// callback of a store.
inline absl::Status StatusOf(absl::FunctionRef<void()> body) {
  return Guarded([&] {
    try {
      body();
      return absl::OkStatus();
    } catch (const Failure& failure) {
      return failure.status;
    }
  });
}

}  // namespace carls
