// The ways to a View, and to a server's list of tables.

#include "kernels/base/status.h"
#include "kernels/config/config.h"
#include "kernels/python/bridge.h"
#include "kernels/python/runtime.h"
#include "kernels/python/view.h"
#include "kernels/remote/connection.h"
#include "kernels/server/replicas.h"
#include "kernels/service/access.h"

namespace carls {
namespace {

template <class Load>
View Loaded(const Load& load) {
  std::shared_ptr<HostedTable> table;
  RunOrRaise(Work::kLong, [&](const Threads& threads) {
    CARLS_ASSIGN_OR_RETURN(table, load(threads));
    return absl::OkStatus();
  });
  return View(std::move(table));
}

// A server, and how to reach it.
class ServerClient {
 public:
  // If it is `brief`, its own calls do not wait for a server that is down.
  ServerClient(std::string address, std::string token, std::string certificates,
               int64_t timeout_ms, bool brief)
      : address_(std::move(address)),
        credentials_{std::move(token), std::move(certificates)},
        timeout_ms_(timeout_ms) {
    if (timeout_ms >= 0) limits_.timeout = absl::Milliseconds(timeout_ms);
    if (brief) limits_.outage = absl::ZeroDuration();
  }

  py::list List() const {
    py::list tables;
    for (const TableInfo& info : Ask<std::vector<TableInfo>>(
             [&](const Connection& server, Cancellation* cancellation) {
               return server.List(limits_, cancellation);
             })) {
      const Stats& stats = info.stats;
      tables.append(py::make_tuple(py::bytes(info.name), py::bytes(info.config),
                                   stats.rows, stats.bytes, stats.step,
                                   static_cast<int64_t>(stats.seed),
                                   py::bytes(stats.disk_error)));
    }
    return tables;
  }

  std::string Config(const std::string& name) const {
    return Ask<TableInfo>(
               [&](const Connection& server, Cancellation* cancellation) {
                 return server.Describe(name, limits_, cancellation);
               })
        .config;
  }

  View Connect(const std::string& name) const {
    TableOptions options = ValueOf(ParseTableOptions(Config(name)));
    options.name = name;
    auto store = std::make_unique<RemoteStore>(options, address_, timeout_ms_);
    RunOrRaise(Work::kRemote, [&](const Threads& threads) {
      return store->Open(credentials_, threads, false).status();
    });
    return View(std::move(options), std::move(store));
  }

  void Drop(const std::string& name) const {
    RunOrRaise(Work::kRemote, [&](const Threads& threads) {
      CARLS_ASSIGN_OR_RETURN(const auto server,
                             Connection::Create(address_, credentials_));
      return server->Drop(name, limits_, threads.cancellation());
    });
  }

 private:
  template <class T>
  T Ask(absl::FunctionRef<absl::StatusOr<T>(const Connection&, Cancellation*)>
            ask) const {
    T answer;
    RunOrRaise(Work::kRemote, [&](const Threads& threads) {
      CARLS_ASSIGN_OR_RETURN(const auto server,
                             Connection::Create(address_, credentials_));
      CARLS_ASSIGN_OR_RETURN(answer, ask(*server, threads.cancellation()));
      return absl::OkStatus();
    });
    return answer;
  }

  const std::string address_;
  const Credentials credentials_;
  const int64_t timeout_ms_;
  TimeLimits limits_;
};

py::object PaddingOf(const View& view) {
  const TableOptions& options = view.options();
  if (options.key_type == KeyType::kInt64)
    return py::int_(Int64Value(options.padding_key));
  return py::bytes(options.padding_key);
}

}  // namespace

void BindView(py::module_& module) {
  py::class_<View>(module, "View")
      .def_static("of_save",
                  [](const std::string& path) {
                    return Loaded([&](const Threads& threads) {
                      return ReplicaOfSave(path, threads);
                    });
                  })
      .def_static("of_version",
                  [](const std::string& name, const std::string& config,
                     const std::vector<ShardFiles>& shards) {
                    return Loaded([&](const Threads& threads) {
                      return ReplicaOfVersion(name, config, shards, threads);
                    });
                  })
      .def_property_readonly(
          "name", [](const View& view) { return view.options().name; })
      .def_property_readonly(
          "dim", [](const View& view) { return view.options().dim; })
      .def_property_readonly(
          "value_type",
          [](const View& view) {
            return static_cast<int>(view.options().value_type);
          })
      .def_property_readonly("padding_key", PaddingOf)
      .def_property_readonly(
          "is_local", [](const View& view) { return view.hosted() != nullptr; })
      .def_property_readonly(
          "combined_searches",
          [](const View& view) {
            return view.hosted() ? view.hosted()->combined_searches() : 0;
          })
      .def("cancel", &View::Cancel)
      .def("describe", &View::Describe)
      .def("lookup", &View::Lookup)
      .def("stored", &View::Stored)
      .def("pool", &View::Pool)
      .def("counts", &View::Counts)
      .def("search", &View::Search)
      .def("score", &View::Score)
      .def("most_common", &View::MostCommon)
      .def("build_index", &View::BuildIndex);

  py::class_<ServerClient>(module, "Client")
      .def(py::init<std::string, std::string, std::string, int64_t, bool>())
      .def("list", &ServerClient::List)
      .def("config",
           [](const ServerClient& client, const std::string& name) {
             return py::bytes(client.Config(name));
           })
      .def("connect", &ServerClient::Connect)
      .def("drop", &ServerClient::Drop);
}

}  // namespace carls
