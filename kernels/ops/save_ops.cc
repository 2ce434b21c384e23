// Ops that save and restore a table. A `source` is a scalar path, or a vector
// of the parts of a snapshot.

#include <algorithm>
#include <deque>

#include "absl/strings/str_cat.h"
#include "kernels/base/limits.h"
#include "kernels/base/memory.h"
#include "kernels/base/status.h"
#include "kernels/client/client.h"
#include "kernels/config/saved_options.h"
#include "kernels/format/file_header.h"
#include "kernels/format/records.h"
#include "kernels/format/saved_tables.h"
#include "kernels/format/table_reader.h"
#include "kernels/io/files.h"
#include "kernels/io/guarded.h"
#include "kernels/io/interrupts.h"
#include "kernels/io/sharded_files.h"
#include "kernels/model/options.h"
#include "kernels/model/stats.h"
#include "kernels/ops/table_op.h"
#include "kernels/ops/tensors.h"
#include "kernels/service/codec.h"
#include "kernels/store/calls.h"
#include "kernels/store/local_store.h"
#include "tensorflow/core/framework/common_shape_fns.h"

namespace carls {
namespace {

absl::StatusOr<std::unique_ptr<ByteSource>> OpenSource(const tf::Tensor& source,
                                                       std::string parts_name) {
  const auto strings = Values<tf::tstring>(source);
  if (source.dims() == 0) return OpenSave(strings[0]);
  return OpenParts({strings.begin(), strings.end()}, std::move(parts_name));
}

absl::StatusOr<std::unique_ptr<ByteSource>> OpenSource(const Call& call) {
  return OpenSource(call.input(1), absl::StrCat("What was saved for \"",
                                                call.options().name, "\""));
}

absl::Status OutputSnapshot(const Tensors& call, Client& table,
                            int64_t most_bytes = -1) {
  constexpr size_t kPartBytes = 32 << 20;
  std::deque<tf::tstring> parts;
  int64_t total = 0;
  const auto append = [&](absl::string_view bytes) {
    CARLS_RETURN_IF_ERROR(
        call.CheckGathered(total += bytes.size(), most_bytes));
    while (!bytes.empty()) {
      if (parts.empty() || parts.back().size() == kPartBytes) {
        // The size is not known ahead, so stop while there is a margin.
        if (!parts.empty())
          CARLS_RETURN_IF_ERROR(
              CheckMemory(8 * kPartBytes, "Going on with a snapshot"));
        // A tstring does not notice a failed allocation until it writes to
        // it.
        ::operator delete(::operator new(kPartBytes));
        parts.emplace_back().reserve(kPartBytes);
      }
      const size_t count =
          std::min(bytes.size(), kPartBytes - parts.back().size());
      parts.back().append(bytes.data(), count);
      bytes.remove_prefix(count);
    }
    return absl::OkStatus();
  };
  CARLS_RETURN_IF_ERROR(table.Save(append, call.threads()));
  CARLS_ASSIGN_OR_RETURN(
      const auto output,
      call.Output<tf::tstring>(0, {}, {static_cast<int64_t>(parts.size())}));
  // A copy of the last part drops the room that it has left.
  output.back() = parts.back();
  std::move(parts.begin(), parts.end() - 1, output.begin());
  return absl::OkStatus();
}

REGISTER_OP("CarlsSave")
    .Input("table: resource")
    .Input("path: string")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class SaveOp : public LongTableOp {
  using LongTableOp::LongTableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const tf::tstring path,
                           call.ReadScalar<tf::tstring>(1, "path"));
    // First, so that an error of the waiting step is not taken for the file's.
    CARLS_RETURN_IF_ERROR(call.Flush());
    return WriteAtomically(path, [&](ByteSink sink) {
      return call.table().Save(sink, call.threads());
    });
  }
};
CARLS_REGISTER_KERNEL("CarlsSave", SaveOp);

// See CheckGathered for `most_bytes`.
REGISTER_OP("CarlsSnapshot")
    .Input("table: resource")
    .Output("parts: string")
    .Attr("most_bytes: int = -1")
    .SetShapeFn(VectorOutputs);

class SnapshotOp : public LongTableOp {
 public:
  explicit SnapshotOp(tf::OpKernelConstruction* context)
      : LongTableOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("most_bytes", &most_bytes_));
  }

 private:
  absl::Status Run(const Call& call) const override {
    if (most_bytes_ >= 0) {
      // Most refusals need no copy first.
      calls::Describe described;
      CARLS_RETURN_IF_ERROR(call.Run(described));
      const Stats& stats = described.stats;
      const int64_t dim = call.options().dim;
      CARLS_RETURN_IF_ERROR(call.CheckGathered(
          4 * stats.rows * (dim + call.options().optimizer.StateFloats(dim)),
          most_bytes_));
    }
    return OutputSnapshot(call, call.table(), most_bytes_);
  }

  int64_t most_bytes_;
};
CARLS_REGISTER_KERNEL("CarlsSnapshot", SnapshotOp);

// With `check_only` it changes nothing, so that all shards restore or none.
REGISTER_OP("CarlsRestore")
    .Input("table: resource")
    .Input("source: string")
    .Attr("optimizer_state: bool")
    .Attr("check_only: bool = false")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class RestoreOp : public TableOp {
 public:
  explicit RestoreOp(tf::OpKernelConstruction* context) : TableOp(context) {
    OP_REQUIRES_OK(context,
                   context->GetAttr("optimizer_state", &optimizer_state_));
    OP_REQUIRES_OK(context, context->GetAttr("check_only", &check_only_));
  }

 private:
  // Once one shard has restored, all must.
  bool IsLong(const TableOptions& options) const override {
    return check_only_ || options.shard.count == 1;
  }

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto source, OpenSource(call));
    return check_only_ ? call.table().CheckRestore(*source, optimizer_state_,
                                                   call.threads())
                       : call.table().Restore(*source, optimizer_state_,
                                              call.threads());
  }

  bool optimizer_state_;
  bool check_only_;
};
CARLS_REGISTER_KERNEL("CarlsRestore", RestoreOp);

// A snapshot of this shard's keys in `source`, so that it need never hold all
// of another sharding's.
REGISTER_OP("CarlsSelect")
    .Input("table: resource")
    .Input("source: string")
    .Output("parts: string")
    .SetShapeFn(VectorOutputs);

class SelectOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto source, OpenSource(call));
    // It evicts nothing, and has an order of use only if the source has.
    CARLS_ASSIGN_OR_RETURN(const SavedTables saved, SavedTables::Open(*source));
    TableOptions options = call.options();
    options.max_size =
        saved.has_order() ? std::optional(kMaxRows) : std::nullopt;
    Client selection(options, std::make_unique<LocalStore>(options), false);
    CARLS_RETURN_IF_ERROR(selection.Restore(*source, true, call.threads()));
    return OutputSnapshot(call, selection);
  }
};
CARLS_REGISTER_KERNEL("CarlsSelect", SelectOp);

// See PlanShards. It takes a shard so as to run where they can see the files.
REGISTER_OP("CarlsPlanShards")
    .Input("table: resource")
    .Input("path: string")
    .Output("shard_paths: string")
    .SetShapeFn(VectorOutputs);

class PlanShardsOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const tf::tstring path,
                           call.ReadScalar<tf::tstring>(1, "path"));
    CARLS_ASSIGN_OR_RETURN(const std::vector<std::string> paths,
                           PlanShards(path, call.options().shard.count));
    return call.OutputCopy<tf::tstring>(
        0, std::vector<tf::tstring>(paths.begin(), paths.end()));
  }
};
CARLS_REGISTER_KERNEL("CarlsPlanShards", PlanShardsOp);

// See CommitShards.
REGISTER_OP("CarlsCommitShards")
    .Input("table: resource")
    .Input("path: string")
    .Input("shard_paths: string")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class CommitShardsOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const tf::tstring path,
                           call.ReadScalar<tf::tstring>(1, "path"));
    const auto paths = Values<tf::tstring>(call.input(2));
    CARLS_RETURN_IF_ERROR(
        CheckRange("The number of shards", paths.size(), 1, kMaxShards));
    return CommitShards(path,
                        std::vector<std::string>(paths.begin(), paths.end()));
  }
};
CARLS_REGISTER_KERNEL("CarlsCommitShards", CommitShardsOp);

// What goes before the snapshots of shards, which have these sizes.
REGISTER_OP("CarlsShardIndex")
    .Input("sizes: int64")
    .Output("index: string")
    .SetShapeFn(ScalarOutputs);

class ShardIndexOp : public FileOp {
  using FileOp::FileOp;

  absl::Status Run(tf::OpKernelContext* context) const override {
    ShardIndex index;
    for (uint64_t size : Values<int64_t>(context->input(0)))
      index.entries.push_back({size, ""});
    tf::tstring all;
    CARLS_RETURN_IF_ERROR(WriteIndex(index, [&](absl::string_view bytes) {
      all.append(bytes.data(), bytes.size());
      return absl::OkStatus();
    }));
    context->set_output(0, tf::Tensor(all));
    return absl::OkStatus();
  }
};
CARLS_REGISTER_KERNEL("CarlsShardIndex", ShardIndexOp);

REGISTER_OP("CarlsInspect")
    .Input("source: string")
    .Output("name: string")
    .Output("config: string")
    .Output("rows: int64")
    .Output("bytes: int64")
    .Output("step: int64")
    .Output("seed: int64")
    .Output("auto_apply: bool")
    .Attr("verify: bool")
    .SetIsStateful()
    .SetShapeFn(ScalarOutputs);

class InspectOp : public FileOp {
 public:
  explicit InspectOp(tf::OpKernelConstruction* context) : FileOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("verify", &verify_));
  }

 private:
  absl::Status Run(tf::OpKernelContext* context) const override {
    CARLS_ASSIGN_OR_RETURN(const auto source,
                           OpenSource(context->input(0), "The snapshot"));
    Interruptible call(IsInGraph(context));
    CARLS_ASSIGN_OR_RETURN(
        const FileHeader header,
        InspectTable(*source, verify_,
                     IntraOpThreads(context, &call.cancellation())));
    CARLS_RETURN_IF_ERROR(SavedOptions(*source, header).status());
    int output = 0;
    for (const std::string& text : {header.name, header.config})
      context->set_output(output++, tf::Tensor(tf::tstring(text)));
    for (int64_t number : std::initializer_list<int64_t>{
             header.rows, static_cast<int64_t>(source->size()),
             header.progress.step,
             static_cast<int64_t>(header.progress.seed)}) {
      context->set_output(output++, tf::Tensor(number));
    }
    context->set_output(output, tf::Tensor(header.client.auto_apply));
    return absl::OkStatus();
  }

  bool verify_;
};
CARLS_REGISTER_KERNEL("CarlsInspect", InspectOp);

// The Unix time in microseconds, and a random number: for a name that must be
// new. TensorFlow's own ops would repeat under a seed, or refuse under
// enable_op_determinism.
REGISTER_OP("CarlsFreshNumbers")
    .Output("microseconds: int64")
    .Output("random: int64")
    .SetIsStateful()
    .SetShapeFn(ScalarOutputs);

class FreshNumbersOp : public FileOp {
  using FileOp::FileOp;

  absl::Status Run(tf::OpKernelContext* context) const override {
    context->set_output(0, tf::Tensor(absl::ToUnixMicros(absl::Now())));
    context->set_output(1, tf::Tensor(NewId()));
    return absl::OkStatus();
  }
};
CARLS_REGISTER_KERNEL("CarlsFreshNumbers", FreshNumbersOp);

// As WriteFile, but a reader or a crash sees the old contents or the new.
REGISTER_OP("CarlsWriteFile")
    .Input("path: string")
    .Input("parts: string")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::NoOutputs);

class WriteFileOp : public FileOp {
  using FileOp::FileOp;

  absl::Status Run(tf::OpKernelContext* context) const override {
    const auto path = Values<tf::tstring>(context->input(0));
    if (path.size() != 1)
      return absl::InvalidArgumentError(
          absl::StrCat("path has ", path.size(), " strings, but must be one."));
    return WriteAtomically(path[0], [&](ByteSink sink) {
      for (const tf::tstring& part : Values<tf::tstring>(context->input(1)))
        CARLS_RETURN_IF_ERROR(sink(part));
      return absl::OkStatus();
    });
  }
};
CARLS_REGISTER_KERNEL("CarlsWriteFile", WriteFileOp);

}  // namespace
}  // namespace carls
