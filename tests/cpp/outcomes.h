// What tests expect of a status.
#pragma once

#include <stdexcept>
#include <utility>

#include "absl/status/statusor.h"
#include "gmock/gmock.h"

namespace carls::test {

using Code = absl::StatusCode;

// These end the test unless all is well.
inline void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}
template <class T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

// Matches a status whose message contains this regular expression.
inline testing::Matcher<absl::Status> FailsWith(Code code,
                                                const std::string& pattern) {
  return testing::AllOf(testing::Property(&absl::Status::code, code),
                        testing::ResultOf(
                            [](const absl::Status& status) {
                              return std::string(status.message());
                            },
                            testing::ContainsRegex(pattern)));
}

}  // namespace carls::test
