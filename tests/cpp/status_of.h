#pragma once

#include "kernels/base/failure.h"

// How an expression fails, or OK. Its value is dropped.
#define STATUS_OF(...) ::carls::StatusOf([&] { __VA_ARGS__; })
