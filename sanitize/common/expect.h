// Checks that end the process. The sanitizer prints the stack.
#pragma once

#include <cstdlib>
#include <iostream>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace carls::sanitize {

inline void Expect(bool holds, absl::string_view rule,
                   const absl::Status& status = absl::OkStatus()) {
  if (holds) return;
  std::cerr << "Expected that " << rule << ".\n";
  if (!status.ok()) std::cerr << status << "\n";
  std::abort();
}

inline void ExpectOk(const absl::Status& status,
                     absl::string_view rule = "a valid call succeeds") {
  Expect(status.ok(), rule, status);
}

template <class T>
T Expected(absl::StatusOr<T> result) {
  ExpectOk(result.status());
  return *std::move(result);
}

// For a call on damaged input.
inline void ExpectOkOrRefusal(const absl::Status& status) {
  Expect(status.ok() || absl::IsInvalidArgument(status) ||
             absl::IsDataLoss(status) || absl::IsUnimplemented(status) ||
             absl::IsFailedPrecondition(status) ||
             absl::IsResourceExhausted(status),
         "bad input gets an error that is meant for it", status);
}

}  // namespace carls::sanitize
