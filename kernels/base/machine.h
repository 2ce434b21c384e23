#pragma once

namespace carls {

// The bytes that this process can still take before the machine, or a control
// group that it is in, runs out. It reads several files.
double AvailableBytes();

}  // namespace carls
