// What the machine and its control groups leave to this process.
#pragma once

#include <string>

namespace carls {

// Both read several files. A test gives them a `root` of its own.

// The bytes that the process can still take before the machine, or a group that
// it is in, runs out.
double AvailableBytes(const std::string& root = "/");

// How many cores' time its groups allow it, or infinity.
double CoreQuota(const std::string& root = "/");

}  // namespace carls
