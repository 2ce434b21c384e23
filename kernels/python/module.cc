// What Python needs that is not a graph op.

#include <dlfcn.h>
#include <string>

#include "kernels/base/limits.h"
#include "kernels/config/config.h"
#include "kernels/io/interrupts.h"
#include "kernels/loss/logits.h"
#include "kernels/model/options.h"
#include "kernels/model/stats.h"
#include "kernels/remote/connection.h"
#include "kernels/remote/last_steps.h"
#include "kernels/remote/remote_store.h"
#include "kernels/server/server.h"
#include "kernels/service/access.h"
#include "kernels/service/forks.h"
#include "kernels/service/messages.h"
#include "kernels/simd/instruction_set.h"
#include "pybind11/pybind11.h"
#include "pybind11/stl.h"

namespace carls {
namespace {

namespace py = pybind11;

// Raises ValueError for a bad argument, and otherwise the class of tf.errors.
void Raise(const absl::Status& status) {
  if (status.ok()) return;
  const py::object text = py::bytes(std::string(status.message()))
                              .attr("decode")("utf-8", "backslashreplace");
  if (absl::IsInvalidArgument(status)) {
    py::set_error(PyExc_ValueError, text);
  } else {
    const py::object type =
        py::module_::import("tensorflow.python.framework.errors_impl")
            .attr("exception_type_from_error_code")(status.raw_code());
    py::set_error(type, type(py::none(), py::none(), text));
  }
  throw py::error_already_set();
}

template <class T>
T ValueOf(absl::StatusOr<T> result) {
  Raise(result.status());
  return *std::move(result);
}

template <class Body>
auto WithoutGil(const Body& body) {
  const py::gil_scoped_release release;
  return body();
}

// Binds `parse` as a function that raises if its argument is bad.
template <class T>
auto Checker(absl::StatusOr<T> parse(absl::string_view)) {
  return [parse](const std::string& bytes) { Raise(parse(bytes).status()); };
}

py::list ListTables(const std::string& address, double seconds) {
  const auto client =
      ValueOf(Connection::Create(address, Credentials::FromEnvironment()));
  const absl::Duration time = absl::Seconds(seconds);
  py::list tables;
  Interruptible call;
  for (const TableInfo& info : ValueOf(WithoutGil(
           [&] { return client->List({time, time}, &call.cancellation()); }))) {
    const Stats& stats = info.stats;
    tables.append(py::make_tuple(py::bytes(info.name), py::bytes(info.config),
                                 stats.rows, stats.bytes, stats.step,
                                 static_cast<int64_t>(stats.seed),
                                 py::bytes(stats.disk_error)));
  }
  return tables;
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
    return py::bool_(py::module_::import("carls_ops._interrupts")
                         .attr(function)(arguments...));
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable("carls_ops._interrupts");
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

// A forked child has none of a server's threads, and must leave its files
// alone.
struct DeleteUnlessForked {
  void operator()(Server* server) const {
    if (!IsForkedFromGrpc()) delete server;
  }
};

void BindServer(py::module_& module) {
  py::class_<Server, std::unique_ptr<Server, DeleteUnlessForked>>(
      module, "Server", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](std::string host, int port, std::string data_dir,
                       std::string certificate, std::string private_key,
                       std::optional<std::string> token, bool insecure,
                       double save_every, int64_t max_memory, int threads,
                       double sync_every, bool train_when_full) {
             return ValueOf(WithoutGil([&] {
                      return Server::Start({host, port, data_dir, certificate,
                                            private_key, token, insecure,
                                            save_every, max_memory, threads,
                                            sync_every, train_when_full});
                    }))
                 .release();
           }),
           py::arg("host"), py::arg("port"), py::arg("data_dir") = "",
           py::arg("certificate") = "", py::arg("private_key") = "",
           py::arg("token") = py::none(), py::arg("insecure") = false,
           py::arg("save_every") = 0, py::arg("max_memory") = 0,
           py::arg("threads") = 0, py::arg("sync_every") = 1,
           py::arg("train_when_full") = false)
      .def_property_readonly("port", &Server::port)
      .def_property_readonly("address", &Server::address)
      .def("stop",
           [](Server& server) {
             if (!IsForkedFromGrpc())
               Raise(WithoutGil([&] { return server.Stop(); }));
           })
      .def(
          "await_stop",
          [](Server& server, double seconds) {
            return server.AwaitStop(absl::Seconds(seconds));
          },
          py::call_guard<py::gil_scoped_release>());
}

}  // namespace

PYBIND11_MODULE(_kernels, module) {
  SetInterruptPolicy(&kInterruptPolicy);
  module.attr("COMPILER") = __VERSION__;
  module.attr("MAX_DIM") = kMaxDim;
  module.attr("MAX_KEY_BYTES") = kMaxKeyBytes;
  module.attr("DEFAULT_SKETCH_BYTES") = kDefaultSketchBytes;
  module.attr("MAX_CLOCK") = kMaxClock;
  module.attr("MAX_COUNT") = kMaxCount;
  module.attr("LARGEST_ROW_COUNT") = kLargestCount;
  module.attr("VOID_LOGIT") = kVoidLogit;

  module.def("check_table", Checker(ParseTableOptions));
  module.def("check_initializer", Checker(ParseInitializer));
  module.def("check_optimizer", Checker(ParseOptimizer));
  module.def("check_sampler", Checker(ParseSampler));
  module.def("check_finite", [](const std::string& name, float value) {
    Raise(CheckFinite(name, value));
  });
  module.def("check_share", [](const std::string& name, float value) {
    Raise(CheckShare(name, value));
  });
  module.def("check_positive", [](const std::string& name, float value) {
    Raise(CheckPositive(name, value));
  });
  module.def("check_address", Checker(HostOf));
  module.def("check_token", Checker(CleanToken));
  module.def("clean_pem",
             [](const std::string& text) { return py::bytes(CleanPem(text)); });

  BindServer(module);
  module.def("environment_credentials", [] {
    const Credentials found = Credentials::FromEnvironment();
    return std::pair(py::bytes(found.token),
                     py::bytes(found.root_certificates));
  });
  module.def("list_tables", ListTables);
  module.def(
      "send_last_steps",
      [] { SendLastSteps([](const RemoteStore&) { return true; }); },
      py::call_guard<py::gil_scoped_release>());

  module.def("instruction_set", simd::InstructionSet);
  module.def("supported_instruction_sets", simd::SupportedInstructionSets);
  module.def("use_instruction_set", simd::UseInstructionSet);
}

}  // namespace carls
