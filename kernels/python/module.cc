// What Python needs that is not a graph op.

#include <dlfcn.h>
#include <string>

#include "kernels/base/limits.h"
#include "kernels/client/pass_end.h"
#include "kernels/config/config.h"
#include "kernels/config/proto.h"
#include "kernels/io/interrupts.h"
#include "kernels/loss/logits.h"
#include "kernels/model/search_request.h"
#include "kernels/python/bridge.h"
#include "kernels/remote/last_steps.h"
#include "kernels/remote/remote_store.h"
#include "kernels/service/access.h"
#include "kernels/simd/instruction_set.h"

namespace carls {
namespace {

// Binds `parse` as a function that raises if its argument is bad.
template <class T>
auto Checker(T parse(absl::string_view)) {
  return [parse](const std::string& bytes) { parse(bytes); };
}

bool IsInterpreters(void (*handler)(int)) {
  Dl_info own, interpreter;
  return dladdr(reinterpret_cast<void*>(handler), &own) &&
         dladdr(reinterpret_cast<void*>(&PyErr_CheckSignals), &interpreter) &&
         own.dli_fbase == interpreter.dli_fbase;
}

template <class... Arguments>
bool AskInterrupts(const char* function, Arguments... arguments) {
  try {
    return py::bool_(py::module_::import("carls_lite._interrupts")
                         .attr(function)(arguments...));
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable("carls_lite._interrupts");
    return false;
  }
}

bool AwaitsInterrupt(bool in_graph) {
  if (!Py_IsInitialized()) return false;
  const py::gil_scoped_acquire gil;
  if (!AskInterrupts("awaits_interrupt", in_graph)) return false;
  Py_AddPendingCall(
      [](void*) {
        AskInterrupts("restore_names");
        return 0;
      },
      nullptr);
  return true;
}

constexpr InterruptPolicy kInterruptPolicy = {IsInterpreters, AwaitsInterrupt};

void TranslateFailure(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Failure& failure) {
    const py::object error =
        py::module_::import("carls_lite._errors")
            .attr("from_status")(absl::StatusCodeToString(failure.code()),
                                 py::bytes(std::string(failure.message())));
    py::set_error(py::type::handle_of(error), error);
  }
}

// By name: whether it has tags, whether it is always one list, and its rule.
py::dict FilterKinds() {
  py::dict kinds;
  for (const FilterKind& kind : kFilterKinds)
    kinds[py::cast(kind.name)] =
        py::make_tuple(kind.has_tags(), kind.holds == FilterKind::kKeyList,
                       static_cast<int>(kind.rule));
  return kinds;
}

}  // namespace

PYBIND11_MODULE(_kernels, module) {
  SetInterruptPolicy(&kInterruptPolicy);
  py::register_local_exception_translator(TranslateFailure);
  module.attr("COMPILER") = __VERSION__;
  module.attr("PROTO_DESCRIPTORS") = py::bytes(std::string(kProtoDescriptors));
  module.attr("MAX_DIM") = kMaxDim;
  module.attr("MAX_KEY_BYTES") = kMaxKeyBytes;
  module.attr("DEFAULT_SKETCH_BYTES") = kDefaultSketchBytes;
  module.attr("MAX_CLOCK") = kMaxClock;
  module.attr("MAX_COUNT") = kMaxCount;
  module.attr("LARGEST_ROW_COUNT") = kLargestCount;
  module.attr("VOID_LOGIT") = kVoidLogit;
  module.attr("FILTER_KINDS") = FilterKinds();

  module.def("check_table", Checker(ParseTableOptions));
  module.def("check_initializer", Checker(ParseInitializer));
  module.def("check_optimizer", Checker(ParseOptimizer));
  module.def("check_sampler", Checker(ParseSampler));
  module.def("unasked_gradient_message", UnaskedGradientMessage);
  module.def("check_finite", CheckFinite);
  module.def("check_share", CheckShare);
  module.def("check_positive", CheckPositive);
  module.def("check_address", Checker(HostOf));
  module.def("check_token", Checker(CleanToken));
  module.def("clean_pem",
             [](const std::string& text) { return py::bytes(CleanPem(text)); });

  BindFiles(module);
  BindView(module);
  BindArchive(module);
  BindServer(module);
  module.def("environment_credentials", [] {
    const Credentials found = Credentials::FromEnvironment();
    return std::pair(py::bytes(found.token),
                     py::bytes(found.root_certificates));
  });
  module.def("spare_threads", [](bool spares) { spares_threads = spares; });
  module.def("release_library_pages", ReleaseLibraryPages);
  module.def(
      "send_last_steps",
      [] { SendLastSteps([](const RemoteStore&) { return true; }); },
      py::call_guard<py::gil_scoped_release>());

  module.def("instruction_set", [] { return simd::InstructionSet(); });
  module.def("supported_instruction_sets", simd::SupportedInstructionSets);
  module.def("use_instruction_set", simd::UseInstructionSet);
}

}  // namespace carls
