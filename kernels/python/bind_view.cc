// The ways to a View, and to a server's list of tables.

#include "absl/time/clock.h"
#include "kernels/config/config.h"
#include "kernels/python/bridge.h"
#include "kernels/remote/connection.h"
#include "kernels/remote/remote_store.h"
#include "kernels/service/access.h"
#include "kernels/store/local_store.h"
#include "kernels/table/replicas.h"

namespace carls {
namespace {

View ViewOfSave(const std::string& path, std::shared_ptr<Disk> disk) {
  return View(RunAs(Work::kLong, ReplicaOfSave, path, disk));
}

View ViewOfVersion(const std::string& name, const std::string& config,
                   const std::vector<ShardFiles>& shards,
                   std::shared_ptr<Disk> disk) {
  return View(RunAs(Work::kLong, ReplicaOfVersion, NamedOptions(name, config),
                    shards, disk));
}

// What carls_ops.Table makes of these arguments and of its defaults, for a
// process that has not imported protobuf. The padding key has the keys' type.
py::bytes DefaultConfig(int64_t dim, int64_t value_type,
                        std::variant<int64_t, std::string> padding_key,
                        int64_t seed, bool bias) {
  pb::DynamicEmbeddingConfig config = {dim};
  config.bias = bias;
  config.value_type = value_type;
  config.seed = seed;
  config.min_count = 1;
  config.key_type = padding_key.index() == 0 ? config.INT64 : config.STRING;
  if (padding_key.index() == 0) {
    config.int64_padding_key = std::get<int64_t>(padding_key);
  } else {
    config.string_padding_key = std::get<std::string>(padding_key);
  }
  config.knowledge_bank_config.initializer.random_uniform_initializer = {-0.05f,
                                                                         0.05f};
  config.gradient_descent_config.learning_rate = 0.1f;
  config.gradient_descent_config.adagrad = {1e-12f, 1e-9f};
  config.gradient_descent_config.weight_decay = 0;
  return std::string(Serialize(config));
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
    for (const pb::TableInfo& info : Ask(&Connection::List)) {
      tables.append(py::make_tuple(py::bytes(info.name), py::bytes(info.config),
                                   info.rows, info.bytes, info.step, info.seed,
                                   py::bytes(info.disk_error)));
    }
    return tables;
  }

  py::bytes Config(const std::string& name) const {
    return Ask(&Connection::Describe, name).config;
  }

  View Connect(const std::string& name) const {
    const auto table =
        std::make_shared<Table>(NamedOptions(name, Config(name)),
                                Table::Role::kReader, address_, timeout_ms_);
    RunOrRaise(Work::kRemote, [&](const Threads& threads) {
      table->remote()->Open(credentials_, threads, false);
    });
    return View(table);
  }

  void Drop(const std::string& name) const { Ask(&Connection::Drop, name); }

 private:
  // For a method that ends in the time limits and a cancellation.
  template <class Result, class... Parameters, class... Given>
  Result Ask(Result (Connection::*method)(Parameters...) const,
             const Given&... given) const {
    return ResultOf(Work::kRemote, [&](const Threads& threads) {
      const auto server = Connection::Create(address_, credentials_);
      return (*server.*method)(given..., limits_, threads.cancellation());
    });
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

LocalStore& LocalOf(const View& view) {
  if (!view.table()->local()) Refuse("The table is on a server.");
  return *view.table()->local();
}

py::dict MissesOf(const View& view) {
  using namespace py::literals;
  const Misses& misses = LocalOf(view).misses();
  return py::dict("unknown_keys"_a = misses.unknown_keys.load(),
                  "fallbacks"_a = misses.fallbacks.load(),
                  "empty_results"_a = misses.empty_results.load());
}

// Freeing a large table takes long. So it is done here, without the GIL, and as
// a rule not by the last request that reads it. No other thread may use `view`.
void Retire(View& view) {
  std::shared_ptr<Table> old = view.table();
  view = View(Table::Replica(view.options()));
  const py::gil_scoped_release release;
  for (int i = 0; i < 100 && old.use_count() > 1; ++i)
    absl::SleepFor(absl::Milliseconds(1));
  old.reset();
}

}  // namespace

void BindView(py::module_& module) {
  module.def("default_config", DefaultConfig);
  py::class_<Disk, std::shared_ptr<Disk>>(module, "Disk")
      .def(py::init([](const std::string& directory, int64_t max_memory) {
        const auto disk = std::make_shared<Disk>(directory, max_memory);
        disk->serves_children = true;
        return disk;
      }));
  py::class_<View> view(module, "View");
  BindTable(view);
  view.def(py::init([](const std::string& name, const std::string& config) {
        return View(std::make_shared<Table>(NamedOptions(name, config),
                                            Table::Role::kWriter));
      }))
      .def_static("of_save", ViewOfSave)
      .def_static("of_version", ViewOfVersion)
      .def("borrow_tags",
           [](const View& view, const View& other) {
             RunOrRaise(Work::kBrief, [&](const Threads&) {
               LocalOf(view).BorrowTags(LocalOf(other));
             });
           })
      .def("retire", Retire)
      .def("cancel", &View::Cancel);

  const auto property = [&](const char* name, auto get) {
    view.def_property_readonly(name, get);
  };
  property("name", [](const View& view) { return view.options().name; });
  property("dim", [](const View& view) { return view.options().dim; });
  property("value_type", [](const View& view) {
    return static_cast<int>(view.options().value_type);
  });
  property("bias", [](const View& view) { return view.options().bias; });
  property("padding_key", PaddingOf);
  property("has_integers", [](const View& view) {
    return view.options().key_type == KeyType::kInt64;
  });
  property("config",
           [](const View& view) { return py::bytes(view.table()->config()); });
  property("is_local",
           [](const View& view) { return !view.table()->remote(); });
  property("is_read_only",
           [](const View& view) { return view.table()->is_read_only(); });
  property("combined_searches",
           [](const View& view) { return view.table()->combined_searches(); });
  property("misses", MissesOf);
  property("serves_dot",
           [](const View& view) { return LocalOf(view).serves_dot(); });

  py::class_<ReplicaChange>(module, "Change")
      .def(py::init([](const View& view, const std::string& path, int64_t mark,
                       int64_t shard, int64_t shards) {
        ReplicaChange change =
            RunAs(Work::kLong, ReadChange, view.table(), path, mark);
        change.shard = {shard, shards};
        return change;
      }));
  module.def("apply_changes", [](const std::vector<ReplicaChange>& changes) {
    RunAs(Work::kBrief, ApplyChanges, changes);
  });

  py::class_<ServerClient>(module, "Client")
      .def(py::init<std::string, std::string, std::string, int64_t, bool>())
      .def("list", &ServerClient::List)
      .def("config", &ServerClient::Config)
      .def("connect", &ServerClient::Connect)
      .def("drop", &ServerClient::Drop);
}

}  // namespace carls
