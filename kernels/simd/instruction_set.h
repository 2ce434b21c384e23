// Which of the compiled instruction sets the kernels run on.
#pragma once

#include <string>
#include <vector>

namespace carls::simd {

// The set in use, by Highway's name for it, such as "AVX2".
extern std::string (*InstructionSet)();

// The compiled sets that this CPU supports, best first.
std::vector<std::string> SupportedInstructionSets();

// Switches the process to a supported set, or returns false. For tests and
// benchmarks: no kernel may be running.
// Tables that were searched under another set must not be searched again.
bool UseInstructionSet(const std::string& name);

// Calls `bind` when the library is loaded, and after each switch.
struct Binding {
  explicit Binding(void (*bind)());
};

}  // namespace carls::simd
