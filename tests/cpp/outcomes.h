// What tests expect of a status.
#pragma once

#include "gmock/gmock.h"
#include "tests/cpp/status_of.h"

namespace carls::test {

// Ends the test unless all is well.
inline void Must(const absl::Status& status) { Raise(status); }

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
