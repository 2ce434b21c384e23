#include "kernels/platform/clock.h"
#include "kernels/python/bridge.h"
#include "kernels/python/view.h"
#include "kernels/server/server.h"
#include "kernels/service/forks.h"

namespace carls {
namespace {

// A forked child has none of a server's threads, and must leave its files
// alone.
struct DeleteUnlessForked {
  void operator()(Server* server) const {
    if (!IsForkedFromGrpc()) delete server;
  }
};

std::vector<Catalog::Entry> TablesOf(const std::vector<const View*>& views) {
  std::vector<Catalog::Entry> tables;
  for (const View* view : views) {
    if (view == nullptr || !view->table()->local())
      throw py::value_error("A server cannot mirror a remote table.");
    tables.push_back(HostedTable::Replica(view->table()));
  }
  return tables;
}

// For each method: its calls by their code, those by their time, and the
// seconds.
py::dict TallyOf(const Server& server) {
  py::dict methods;
  for (const auto& [method, calls] : server.tally().ByMethod()) {
    std::map<std::string, int64_t> by_code;
    for (const auto [code, count] : calls.by_code)
      by_code[absl::StatusCodeToString(code)] = count;
    methods[py::str(method)] =
        py::make_tuple(by_code, calls.by_time, calls.seconds);
  }
  return methods;
}

}  // namespace

// All that uses the server's catalog must have ended before `stop`.
void BindServer(py::module_& module) {
  module.attr("BUCKET_SECONDS") = CallTally::kBucketSeconds;
  module.def(
      "check_listener",
      [](std::string host, int port, std::string certificate,
         std::optional<std::string> token, bool insecure) {
        Raise(Server::CheckAccess(
            {host, port, "", certificate, "", token, insecure}));
      },
      py::arg("host"), py::arg("port"), py::arg("certificate") = "",
      py::arg("token") = py::none(), py::arg("insecure") = false);
  py::class_<Server, std::unique_ptr<Server, DeleteUnlessForked>>(
      module, "Server", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](std::string host, int port, std::string data_dir,
                       std::string certificate, std::string private_key,
                       std::optional<std::string> token, bool insecure,
                       double save_every, int64_t max_memory, int threads,
                       double sync_every, bool train_when_full,
                       const std::optional<std::vector<const View*>>& views) {
             const auto replicas =
                 views ? std::optional(TablesOf(*views)) : std::nullopt;
             return ValueOf(WithoutGil([&] {
                      return Server::Start(
                          {host, port, data_dir, certificate, private_key,
                           token, insecure, save_every, max_memory, threads,
                           sync_every, train_when_full, replicas});
                    }))
                 .release();
           }),
           py::arg("host"), py::arg("port"), py::arg("data_dir") = "",
           py::arg("certificate") = "", py::arg("private_key") = "",
           py::arg("token") = py::none(), py::arg("insecure") = false,
           py::arg("save_every") = 0, py::arg("max_memory") = 0,
           py::arg("threads") = 0, py::arg("sync_every") = 1,
           py::arg("train_when_full") = false, py::arg("replicas") = py::none())
      .def_property_readonly("port", &Server::port)
      .def_property_readonly("address", &Server::address)
      .def("mirror",
           [](Server& server, const std::vector<const View*>& views,
              const std::vector<ReplicaChange>& changes) {
             const auto replicas = TablesOf(views);
             RunOrRaise(Work::kBrief, [&](const Threads& threads) {
               Raise(server.catalog().Mirror(replicas, changes, threads));
             });
           })
      .def("table",
           [](Server& server, const std::string& name) {
             const auto found =
                 WithoutGil([&] { return server.catalog().Find(name, 0); });
             if (!found.ok())
               Raise(absl::NotFoundError(found.status().message()));
             return View((*found)->table(), true);
           })
      .def(
          "tables",
          [](Server& server) {
            std::vector<View> views;
            for (Catalog::Entry& table : server.catalog().All())
              views.emplace_back(table->table());
            return views;
          },
          py::call_guard<py::gil_scoped_release>())
      .def("set_healthy", &Server::SetHealthy,
           py::call_guard<py::gil_scoped_release>())
      .def("tally", TallyOf)
      .def("seconds_since_sync",
           [](const Server& server) {
             const std::optional<absl::Time> last = server.last_synced();
             return last ? std::optional(
                               absl::ToDoubleSeconds(TheClock().Now() - *last))
                         : std::nullopt;
           })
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

}  // namespace carls
