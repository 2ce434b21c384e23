// Ops that make a table, connect it, and describe it.

#include "kernels/ops/table_op.h"
#include "kernels/platform/guarded.h"
#include "kernels/rows/budget.h"
#include "tensorflow/core/framework/resource_mgr.h"

namespace carls {
namespace {

const Specs kShard = {"shard: int = 0", "shards: int = 1"};

// Makes the table, or the shard of it that the op's attributes name.
TableResource* MakeTable(const Tensors& call, TableOptions options,
                         const std::string& address, int64_t timeout_ms,
                         const std::string& directory = "",
                         int64_t max_memory = 0) {
  const Shard shard = {call.Attr<int64_t>("shard"),
                       call.Attr<int64_t>("shards")};
  CheckRange("shards", shard.count, 1, kMaxShards);
  CheckRange("shard", shard.index, 0, shard.count - 1);
  options.shard = shard;
  if (options.max_size) options.max_size = shard.ShareOf(*options.max_size);
  if (!directory.empty())
    options.disk = std::make_shared<Disk>(directory, shard.ShareOf(max_memory));
  const auto role = call.Attr<bool>("auto_apply") ? Table::Role::kTrainer
                                                  : Table::Role::kManualTrainer;
  return new TableResource(options, role, address, timeout_ms);
}

// The resource manager also lists the table, for copies of the handle that
// were serialized on the way.
void OutputOwner(const Tensors& call, TableResource* resource) {
  const auto handle = tf::ResourceHandle::MakeRefCountingHandle(
      resource, call.context()->device()->name());
  call.OutputScalars(0, handle);
  Raise(call.context()->resource_manager()->CreateUnowned(
      handle.container(), handle.name(), resource));
}

// Without a `shared_name` the handle owns the table. With one, the resource
// manager does: a session runs this op anew for every call.
CARLS_OP(CarlsTable, OptionsOp, Outputs(kTable),
         Attrs(kOptions, "shared_name: string = ''",
               "service_address: string = ''", "timeout_ms: int = -1",
               "auto_apply: bool = true", kShard),
         Shapes(kScalar)) {
  const auto make = [&] {
    return MakeTable(call, call.options(), call.Attr("service_address"),
                     call.Attr<int64_t>("timeout_ms"));
  };
  const std::string shared_name = call.Attr("shared_name");
  if (shared_name.empty()) return OutputOwner(call, make());
  const auto handle =
      tf::MakeResourceHandle<TableResource>(call.context(), "", shared_name);
  call.OutputScalars(0, handle);
  tf::core::RefCountPtr<TableResource> found;
  Raise(tf::LookupOrCreateResource<TableResource>(
      call.context(), handle, &found,
      [&](TableResource** made) { return Guarded([&] { *made = make(); }); }));
}

// CarlsTable for eager calls. TensorFlow keeps a kernel for each set of
// attributes that it has run, so what differs between tables is an input.
CARLS_OP(CarlsNewTable, PlainOp,
         Inputs(kOptions, "service_address: string", "timeout_ms: int64",
                "directory: string", "max_memory: int64"),
         Outputs(kTable), Attrs("auto_apply: bool", kShard), Shapes(kScalar)) {
  const auto options =
      NamedOptions(call.ReadString("table_name"), call.ReadString("config"));
  OutputOwner(call, MakeTable(call, options, call.ReadString("service_address"),
                              call.ReadScalar<int64_t>("timeout_ms"),
                              call.ReadString("directory"),
                              call.ReadScalar<int64_t>("max_memory")));
}

const Specs kFirstStats = {"rows: int64",         "step: int64",
                           "seed: int64",         "bytes: int64",
                           "admissions: int64",   "evictions: int64",
                           "learning_rate: float"};

// Like every op that reads the table, it first applies the waiting step.
Stats OutputFirstStats(const Call& call) {
  const Stats stats = call.table().Describe(call.threads());
  call.OutputScalars(0, stats.rows, stats.step,
                     static_cast<int64_t>(stats.seed), stats.bytes,
                     stats.admissions, stats.evictions, stats.learning_rate);
  return stats;
}

// Saved graphs expect no more outputs of this one.
CARLS_OP(CarlsStats, TableOp, Inputs(kTable), Outputs(kFirstStats),
         Shapes(kScalar)) {
  OutputFirstStats(call);
}

CARLS_OP(CarlsStatsV2, TableOp, Inputs(kTable),
         Outputs(kFirstStats, "index_bytes: int64", "search_recall: float",
                 "clock: int64", "turned_away: int64", "disk_error: string"),
         Shapes(kScalar)) {
  const Stats stats = OutputFirstStats(call);
  call.OutputScalars(7, stats.index_bytes, stats.search_recall, stats.clock,
                     stats.turned_away, tf::tstring(stats.disk_error));
}

// See RemoteStore::Open. It is run eagerly, so that no graph holds a token.
CARLS_OP(CarlsOpen, TableOp,
         Inputs(kTable, "token: string", "root_certificates: string"),
         Outputs("config: string", "seed: int64"), Attrs("create: bool = true"),
         Shapes(kScalar)) {
  const pb::TableInfo info = call.remote().Open(
      {call.ReadString("token"), call.ReadString("root_certificates")},
      call.threads(), call.Attr<bool>("create"));
  call.OutputScalars(0, tf::tstring(info.config), info.seed);
}

CARLS_OP(CarlsSetTimeout, TableOp, Inputs(kTable, "timeout_ms: int64")) {
  call.remote().SetTimeout(call.ReadScalar<int64_t>("timeout_ms"));
}

}  // namespace
}  // namespace carls
