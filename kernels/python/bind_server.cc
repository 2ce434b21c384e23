#include "kernels/platform/clock.h"
#include "kernels/python/bridge.h"
#include "kernels/server/server.h"
#include "kernels/service/transport.h"

namespace carls {
namespace {

// A forked child has none of a server's threads, and must leave its files
// alone.
struct DeleteUnlessForked {
  void operator()(Server* server) const {
    if (!IsForkedFromGrpc()) delete server;
  }
};
using ServerHolder = std::unique_ptr<Server, DeleteUnlessForked>;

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

ServerHolder StartServer(ServerOptions options,
                         const std::optional<std::vector<const View*>>& views) {
  if (views) options.replicas = TablesOf(*views);
  return ServerHolder(
      WithoutGil([&] { return Server::Start(options); }).release());
}

void MirrorViews(Server& server, const std::vector<const View*>& views,
                 const std::vector<ReplicaChange>& changes) {
  RunAs(Work::kBrief, &Catalog::Mirror, server.catalog(), TablesOf(views),
        changes);
}

View FindView(Server& server, const std::string& name) try {
  return View(server.catalog().Find(name, 0)->table(), true);
} catch (const Failure& failure) {
  Fail(Code::kNotFound, failure.message());
}

std::vector<View> AllViews(Server& server) {
  std::vector<View> views;
  for (Catalog::Entry& table : server.catalog().All())
    views.emplace_back(table->table());
  return views;
}

std::optional<double> SecondsSinceSync(const Server& server) {
  const std::optional<absl::Time> last = server.last_synced();
  if (!last) return std::nullopt;
  return absl::ToDoubleSeconds(TheClock().Now() - *last);
}

void StopServer(Server& server) {
  if (!IsForkedFromGrpc()) server.Stop();
}

bool AwaitStop(Server& server, double seconds) {
  return server.AwaitStop(absl::Seconds(seconds));
}

}  // namespace

// All that uses the server's catalog must have ended before `stop`.
void BindServer(py::module_& module) {
  using py::operator""_a;
  using std::string;
  module.attr("BUCKET_SECONDS") = CallTally::kBucketSeconds;
  py::class_<ServerOptions>(module, "ServerOptions")
      .def(py::init<string, int, string, string, string, std::optional<string>,
                    bool, double, int64_t, int, double, bool, string>(),
           "host"_a, "port"_a, "data_dir"_a = "", "certificate"_a = "",
           "private_key"_a = "", "token"_a = py::none(), "insecure"_a = false,
           "save_every"_a = 0, "max_memory"_a = 0, "threads"_a = 0,
           "sync_every"_a = 1, "train_when_full"_a = false, "rows_dir"_a = "")
      .def("check_access", Server::CheckAccess);
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<Server, ServerHolder>(module, "Server",
                                   py::release_gil_before_calling_cpp_dtor())
      .def(py::init(&StartServer))
      .def_property_readonly("port", &Server::port)
      .def_property_readonly("address", &Server::address)
      .def("mirror", MirrorViews)
      .def("table", FindView, without_gil)
      .def("tables", AllViews, without_gil)
      .def("set_healthy", &Server::SetHealthy, without_gil)
      .def("tally", TallyOf)
      .def("seconds_since_sync", SecondsSinceSync)
      .def("stop", StopServer, without_gil)
      .def("await_stop", AwaitStop, without_gil);
}

}  // namespace carls
