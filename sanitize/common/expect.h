// Checks that end the process. The sanitizer prints the stack.
#pragma once

#include <cstdlib>
#include <iostream>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "tests/cpp/status_of.h"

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

// For a call on damaged input.
inline void ExpectOkOrRefusal(const absl::Status& status) {
  Expect(status.ok() || absl::IsInvalidArgument(status) ||
             absl::IsDataLoss(status) || absl::IsUnimplemented(status) ||
             absl::IsFailedPrecondition(status) ||
             absl::IsResourceExhausted(status),
         "bad input gets an error that is meant for it", status);
}

}  // namespace carls::sanitize
