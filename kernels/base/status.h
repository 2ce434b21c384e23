#pragma once

#include <utility>

#include "absl/status/status.h"

#define CARLS_RETURN_IF_ERROR(expression)                     \
  do {                                                        \
    if (absl::Status failure = (expression); !failure.ok()) { \
      return failure;                                         \
    }                                                         \
  } while (false)

#define CARLS_JOIN_TOKENS(a, b) a##b
#define CARLS_JOIN(a, b) CARLS_JOIN_TOKENS(a, b)
#define CARLS_ASSIGN_OR_RETURN(target, expression)   \
  auto CARLS_JOIN(result_, __LINE__) = (expression); \
  if (!CARLS_JOIN(result_, __LINE__).ok()) {         \
    return CARLS_JOIN(result_, __LINE__).status();   \
  }                                                  \
  target = *std::move(CARLS_JOIN(result_, __LINE__))
