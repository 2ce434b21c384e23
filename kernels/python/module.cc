// What Python needs that is not a graph op.

#include <string>

#include "kernels/config/config.h"
#include "kernels/simd/instruction_set.h"
#include "kernels/table/limits.h"
#include "pybind11/pybind11.h"
#include "pybind11/stl.h"

namespace carls {
namespace {

// Binds `parse` as a function that raises ValueError for a bad serialized
// proto.
template <class T>
auto Checker(absl::StatusOr<T> parse(absl::string_view)) {
  return [parse](const std::string& bytes) {
    const absl::Status status = parse(bytes).status();
    if (!status.ok())
      throw pybind11::value_error(std::string(status.message()));
  };
}

}  // namespace

PYBIND11_MODULE(_kernels, module) {
  module.attr("COMPILER") = __VERSION__;
  module.attr("MAX_DIM") = kMaxDim;
  module.attr("MAX_KEY_BYTES") = kMaxKeyBytes;
  module.attr("MAX_COUNT") = kMaxCount;

  module.def("check_table", Checker(ParseTableOptions));
  module.def("check_initializer", Checker(ParseInitializer));
  module.def("check_optimizer", Checker(ParseOptimizer));
  module.def("check_sampler", Checker(ParseSampler));

  module.def("instruction_set", simd::InstructionSet);
  module.def("supported_instruction_sets", simd::SupportedInstructionSets);
  module.def("use_instruction_set", simd::UseInstructionSet);
}

}  // namespace carls
