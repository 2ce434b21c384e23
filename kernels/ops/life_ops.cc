// Ops that make a table, connect it, and describe it.

#include "kernels/ops/table_op.h"
#include "tensorflow/core/framework/resource_mgr.h"

namespace carls {
namespace {

// Makes the table, or the shard of it, that its attributes name.
struct MakingOp : PlainOp {
  using PlainOp::PlainOp;
  const Table::Role role = Attr<bool>(def(), "auto_apply")
                               ? Table::Role::kTrainer
                               : Table::Role::kManualTrainer;
  const Shard shard = {Attr<int64_t>(def(), "shard"),
                       Attr<int64_t>(def(), "shards")};

  TableResource* Make(TableOptions options, const std::string& address,
                      int64_t timeout_ms) const {
    Raise(CheckRange("shards", shard.count, 1, kMaxShards));
    Raise(CheckRange("shard", shard.index, 0, shard.count - 1));
    options.shard = shard;
    if (options.max_size) options.max_size = shard.ShareOf(*options.max_size);
    return new TableResource(options, role, address, timeout_ms);
  }

  // The resource manager also lists the table, for copies of the handle that
  // were serialized on the way.
  static void OutputOwner(const Tensors& call, TableResource* resource) {
    const auto handle = tf::ResourceHandle::MakeRefCountingHandle(
        resource, call.context()->device()->name());
    call.OutputScalars(0, handle);
    Raise(call.context()->resource_manager()->CreateUnowned(
        handle.container(), handle.name(), resource));
  }
};

// Without a `shared_name` the handle owns the table. With one, the resource
// manager does: a session runs this op anew for every call.
REGISTER_OP("CarlsTable")
    .Output("table: resource")
    .CARLS_OPTIONS_ATTRS.Attr("shared_name: string = ''")
    .Attr("service_address: string = ''")
    .Attr("timeout_ms: int = -1")
    .Attr("auto_apply: bool = true")
    .Attr("shard: int = 0")
    .Attr("shards: int = 1")
    .SetShapeFn(Shapes(kScalar));

struct CreateOp : MakingOp {
  using MakingOp::MakingOp;
  const TableOptions options =
      NamedOptions(Attr(def(), "table_name"), Attr(def(), "config"));
  const std::string shared_name = Attr(def(), "shared_name");
  const std::string address = Attr(def(), "service_address");
  const int64_t timeout_ms = Attr<int64_t>(def(), "timeout_ms");

  void Run(const Tensors& call) const override {
    if (shared_name.empty())
      return OutputOwner(call, Make(options, address, timeout_ms));
    const auto handle =
        tf::MakeResourceHandle<TableResource>(call.context(), "", shared_name);
    call.OutputScalars(0, handle);
    tf::core::RefCountPtr<TableResource> found;
    Raise(tf::LookupOrCreateResource<TableResource>(
        call.context(), handle, &found, [&](TableResource** made) {
          return StatusOf([&] { *made = Make(options, address, timeout_ms); });
        }));
  }
};
CARLS_REGISTER_KERNEL(CarlsTable, CreateOp);

// CarlsTable for eager calls. TensorFlow keeps a kernel for each set of
// attributes that it has run, so what differs between tables is an input.
REGISTER_OP("CarlsNewTable")
    .Input("config: string")
    .Input("table_name: string")
    .Input("service_address: string")
    .Input("timeout_ms: int64")
    .Output("table: resource")
    .Attr("auto_apply: bool")
    .Attr("shard: int = 0")
    .Attr("shards: int = 1")
    .SetShapeFn(Shapes(kScalar));

CARLS_KERNEL(CarlsNewTable, MakingOp) {
  const std::string config = call.ReadString(0, "config");
  const auto options = NamedOptions(call.ReadString(1, "table_name"), config);
  OutputOwner(call, Make(options, call.ReadString(2, "service_address"),
                         call.ReadScalar<int64_t>(3, "timeout_ms")));
}

// Like every op that reads the table, it first applies the waiting step.
#define CARLS_STATS_OP(name)          \
  CARLS_TABLE_OP(name)                \
      .Output("rows: int64")          \
      .Output("step: int64")          \
      .Output("seed: int64")          \
      .Output("bytes: int64")         \
      .Output("admissions: int64")    \
      .Output("evictions: int64")     \
      .Output("learning_rate: float") \
      .SetShapeFn(Shapes(kScalar))

// Saved graphs expect no more outputs of this one.
CARLS_STATS_OP("CarlsStats");
CARLS_STATS_OP("CarlsStatsV2")
    .Output("index_bytes: int64")
    .Output("search_recall: float")
    .Output("clock: int64")
    .Output("turned_away: int64")
    .Output("disk_error: string");

CARLS_KERNEL(CarlsStats, TableOp) {
  const Stats stats = call.table().Describe(call.threads());
  call.OutputScalars(0, stats.rows, stats.step,
                     static_cast<int64_t>(stats.seed), stats.bytes,
                     stats.admissions, stats.evictions, stats.learning_rate);
  if (call.output_count() > 7)
    call.OutputScalars(7, stats.index_bytes, stats.search_recall, stats.clock,
                       stats.turned_away, tf::tstring(stats.disk_error));
}
CARLS_REGISTER_KERNEL(CarlsStatsV2, CarlsStatsKernel);

// See RemoteStore::Open. It is run eagerly, so that no graph holds a token.
CARLS_TABLE_OP("CarlsOpen")
    .Input("token: string")
    .Input("root_certificates: string")
    .Output("config: string")
    .Output("seed: int64")
    .Attr("create: bool = true")
    .SetShapeFn(Shapes(kScalar));

CARLS_KERNEL(CarlsOpen, TableOp) {
  const pb::TableInfo info = ValueOf(call.remote().Open(
      {call.ReadString(1, "token"), call.ReadString(2, "root_certificates")},
      call.threads(), Attr<bool>(def(), "create")));
  call.OutputScalars(0, tf::tstring(info.config), info.seed);
}

CARLS_TABLE_OP("CarlsSetTimeout")
    .Input("timeout_ms: int64")
    .SetShapeFn(Shapes());

CARLS_KERNEL(CarlsSetTimeout, TableOp) {
  call.remote().SetTimeout(call.ReadScalar<int64_t>(1, "timeout_ms"));
}

}  // namespace
}  // namespace carls
