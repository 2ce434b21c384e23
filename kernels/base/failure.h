// The one way to fail: a call throws a Failure. Its status becomes a value only
// where it is stored, inspected or sent.
#pragma once

#include <optional>
#include <stdexcept>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace carls {

using Code = absl::StatusCode;

struct Failure : std::runtime_error {
  explicit Failure(absl::Status status)
      : runtime_error(status.ToString()), status(std::move(status)) {}

  Code code() const { return status.code(); }
  absl::string_view message() const { return status.message(); }

  absl::Status status;
};

inline void Raise(const absl::Status& status) {
  if (!status.ok()) throw Failure(status);
}

template <class... Parts>
[[noreturn]] void Fail(Code code, const Parts&... parts) {
  throw Failure(absl::Status(code, absl::StrCat(parts...)));
}

// For a bad argument.
template <class... Parts>
[[noreturn]] void Refuse(const Parts&... parts) {
  Fail(Code::kInvalidArgument, parts...);
}

// These three let std::bad_alloc and Cancelled pass. See Guarded for those.
inline absl::Status StatusOf(absl::FunctionRef<void()> body) try {
  body();
  return absl::OkStatus();
} catch (const Failure& failure) {
  return failure.status;
}

inline bool Succeeds(absl::FunctionRef<void()> body) {
  return StatusOf(body).ok();
}

// What `body` returns, or nothing if it fails. With `expected`, a failure of
// any other code is thrown on.
template <class Body>
auto Attempt(const Body& body, std::optional<Code> expected = {})
    -> std::optional<decltype(body())> try {
  return body();
} catch (const Failure& failure) {
  if (expected && failure.code() != expected) throw;
  return std::nullopt;
}

}  // namespace carls
