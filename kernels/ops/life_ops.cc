// Ops that make a table, connect it, and describe it.

#include "kernels/base/limits.h"
#include "kernels/base/status.h"
#include "kernels/config/config.h"
#include "kernels/io/guarded.h"
#include "kernels/model/options.h"
#include "kernels/model/shard.h"
#include "kernels/model/stats.h"
#include "kernels/ops/table_op.h"
#include "kernels/ops/table_resource.h"
#include "kernels/ops/tensors.h"
#include "kernels/remote/remote_store.h"
#include "kernels/service/access.h"
#include "kernels/service/messages.h"
#include "kernels/store/calls.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/resource_mgr.h"

namespace carls {
namespace {

REGISTER_OP("CarlsTable")
    .Output("table: resource")
    .Attr("config: string")
    .Attr("table_name: string")
    .Attr("shared_name: string = ''")
    .Attr("service_address: string = ''")
    .Attr("timeout_ms: int = -1")
    .Attr("auto_apply: bool = true")
    .Attr("shard: int = 0")
    .Attr("shards: int = 1")
    .SetShapeFn(tf::shape_inference::ScalarShape);

// Makes them those of the shard that the attributes name.
absl::StatusOr<TableOptions> ShardOptions(TableOptions options,
                                          tf::AttrSlice attributes) {
  Shard& shard = options.shard;
  CARLS_RETURN_IF_ERROR(tf::GetNodeAttr(attributes, "shard", &shard.index));
  CARLS_RETURN_IF_ERROR(tf::GetNodeAttr(attributes, "shards", &shard.count));
  CARLS_RETURN_IF_ERROR(CheckRange("shards", shard.count, 1, kMaxShards));
  CARLS_RETURN_IF_ERROR(CheckRange("shard", shard.index, 0, shard.count - 1));
  if (options.max_size) options.max_size = shard.ShareOf(*options.max_size);
  return options;
}

// The resource manager also lists the table, for copies of the handle that were
// serialized on the way.
absl::Status MakeOwner(tf::OpKernelContext* context, TableResource* resource,
                       tf::ResourceHandle& handle) {
  handle = tf::ResourceHandle::MakeRefCountingHandle(resource,
                                                     context->device()->name());
  return context->resource_manager()->CreateUnowned(handle.container(),
                                                    handle.name(), resource);
}

// Without a `shared_name` the handle owns the table. With one, the resource
// manager does: a session runs this op anew for every call.
class CreateOp : public tf::OpKernel {
 public:
  explicit CreateOp(tf::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_VALUE(options_, context, OptionsAttrs(context));
    OP_REQUIRES_VALUE(options_, context, ShardOptions(options_, def()));
    OP_REQUIRES_OK(context, context->GetAttr("shared_name", &shared_name_));
    OP_REQUIRES_OK(context, context->GetAttr("service_address", &address_));
    OP_REQUIRES_OK(context, context->GetAttr("timeout_ms", &timeout_ms_));
    OP_REQUIRES_OK(context, context->GetAttr("auto_apply", &auto_apply_));
  }

  void Compute(tf::OpKernelContext* context) override {
    context->SetStatus(Guarded([&] {
      tf::Tensor* output;
      CARLS_RETURN_IF_ERROR(context->allocate_output(0, {}, &output));
      tf::ResourceHandle& handle = output->scalar<tf::ResourceHandle>()();
      if (!shared_name_.empty()) {
        handle =
            tf::MakeResourceHandle<TableResource>(context, "", shared_name_);
        tf::core::RefCountPtr<TableResource> found;
        return tf::LookupOrCreateResource<TableResource>(
            context, handle, &found, [&](TableResource** made) {
              *made = new TableResource(options_, auto_apply_, address_,
                                        timeout_ms_);
              return absl::OkStatus();
            });
      }
      return MakeOwner(
          context,
          new TableResource(options_, auto_apply_, address_, timeout_ms_),
          handle);
    }));
  }

 private:
  TableOptions options_;
  std::string shared_name_;
  std::string address_;
  int64_t timeout_ms_;
  bool auto_apply_;
};
CARLS_REGISTER_KERNEL("CarlsTable", CreateOp);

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
    .SetShapeFn(tf::shape_inference::ScalarShape);

class NewTableOp : public FileOp {
 public:
  explicit NewTableOp(tf::OpKernelConstruction* context) : FileOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("auto_apply", &auto_apply_));
  }

 private:
  absl::Status Run(tf::OpKernelContext* context) const override {
    TableOptions options;
    const Tensors call(context, options);
    CARLS_ASSIGN_OR_RETURN(const auto config,
                           call.ReadScalar<tf::tstring>(0, "config"));
    CARLS_ASSIGN_OR_RETURN(options, ParseTableOptions(config));
    CARLS_ASSIGN_OR_RETURN(options, ShardOptions(options, def()));
    CARLS_ASSIGN_OR_RETURN(options.name,
                           call.ReadScalar<tf::tstring>(1, "table_name"));
    CARLS_ASSIGN_OR_RETURN(const std::string address,
                           call.ReadScalar<tf::tstring>(2, "service_address"));
    CARLS_ASSIGN_OR_RETURN(const int64_t timeout_ms,
                           call.ReadScalar<int64_t>(3, "timeout_ms"));
    tf::Tensor* output;
    CARLS_RETURN_IF_ERROR(context->allocate_output(0, {}, &output));
    return MakeOwner(
        context, new TableResource(options, auto_apply_, address, timeout_ms),
        output->scalar<tf::ResourceHandle>()());
  }

  bool auto_apply_;
};
CARLS_REGISTER_KERNEL("CarlsNewTable", NewTableOp);

// Like every op that reads the table, it first applies the waiting step.
REGISTER_OP("CarlsStats")
    .Input("table: resource")
    .Output("rows: int64")
    .Output("step: int64")
    .Output("seed: int64")
    .Output("bytes: int64")
    .Output("admissions: int64")
    .Output("evictions: int64")
    .Output("learning_rate: float")
    .SetShapeFn(ScalarOutputs);

// It has more outputs than saved graphs expect of the other.
REGISTER_OP("CarlsStatsV2")
    .Input("table: resource")
    .Output("rows: int64")
    .Output("step: int64")
    .Output("seed: int64")
    .Output("bytes: int64")
    .Output("admissions: int64")
    .Output("evictions: int64")
    .Output("learning_rate: float")
    .Output("index_bytes: int64")
    .Output("search_recall: float")
    .Output("clock: int64")
    .Output("turned_away: int64")
    .Output("disk_error: string")
    .SetShapeFn(ScalarOutputs);

class StatsOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    calls::Describe described;
    CARLS_RETURN_IF_ERROR(call.Run(described));
    const Stats& stats = described.stats;
    int output = 0;
    for (int64_t number :
         {stats.rows, stats.step, static_cast<int64_t>(stats.seed), stats.bytes,
          stats.admissions, stats.evictions})
      CARLS_RETURN_IF_ERROR(call.OutputScalar(output++, number));
    CARLS_RETURN_IF_ERROR(call.OutputScalar(output++, stats.learning_rate));
    if (output == call.output_count()) return absl::OkStatus();
    CARLS_RETURN_IF_ERROR(call.OutputScalar(output++, stats.index_bytes));
    CARLS_RETURN_IF_ERROR(call.OutputScalar(output++, stats.search_recall));
    CARLS_RETURN_IF_ERROR(call.OutputScalar(output++, stats.clock));
    CARLS_RETURN_IF_ERROR(call.OutputScalar(output++, stats.turned_away));
    return call.OutputScalar<tf::tstring>(output, stats.disk_error);
  }
};
CARLS_REGISTER_KERNEL("CarlsStats", StatsOp);
CARLS_REGISTER_KERNEL("CarlsStatsV2", StatsOp);

// See RemoteStore::Open. It is run eagerly, so that no graph holds a token.
REGISTER_OP("CarlsOpen")
    .Input("table: resource")
    .Input("token: string")
    .Input("root_certificates: string")
    .Output("config: string")
    .Output("seed: int64")
    .Attr("create: bool = true")
    .SetShapeFn(ScalarOutputs);

class OpenOp : public TableOp {
 public:
  explicit OpenOp(tf::OpKernelConstruction* context) : TableOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("create", &create_));
  }

 private:
  absl::Status Run(const Call& call) const override {
    Credentials credentials;
    CARLS_ASSIGN_OR_RETURN(credentials.token,
                           call.ReadScalar<tf::tstring>(1, "token"));
    CARLS_ASSIGN_OR_RETURN(
        credentials.root_certificates,
        call.ReadScalar<tf::tstring>(2, "root_certificates"));
    CARLS_ASSIGN_OR_RETURN(RemoteStore * store, call.remote());
    CARLS_ASSIGN_OR_RETURN(const TableInfo info,
                           store->Open(credentials, call.threads(), create_));
    CARLS_RETURN_IF_ERROR(call.OutputScalar<tf::tstring>(0, info.config));
    return call.OutputScalar<int64_t>(1, info.stats.seed);
  }

  bool create_;
};
CARLS_REGISTER_KERNEL("CarlsOpen", OpenOp);

REGISTER_OP("CarlsSetTimeout")
    .Input("table: resource")
    .Input("timeout_ms: int64")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class SetTimeoutOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const int64_t timeout,
                           call.ReadScalar<int64_t>(1, "timeout_ms"));
    CARLS_ASSIGN_OR_RETURN(RemoteStore * store, call.remote());
    store->SetTimeout(timeout);
    return absl::OkStatus();
  }
};
CARLS_REGISTER_KERNEL("CarlsSetTimeout", SetTimeoutOp);

}  // namespace
}  // namespace carls
