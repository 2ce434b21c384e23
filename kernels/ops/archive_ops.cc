// Ops that write and read the files of an archive's versions.

#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "kernels/base/status.h"
#include "kernels/client/joint_save.h"
#include "kernels/format/file_header.h"
#include "kernels/format/table_reader.h"
#include "kernels/io/chain.h"
#include "kernels/io/files.h"
#include "kernels/io/guarded.h"
#include "kernels/io/interrupts.h"
#include "kernels/ops/table_op.h"
#include "kernels/ops/tensors.h"
#include "kernels/service/forks.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/resource_mgr.h"

namespace carls {
namespace {

// Those of the first inputs, one for each of `resources`, which keep them.
absl::StatusOr<std::vector<Client*>> FindTables(tf::OpKernelContext* context,
                                                TableResources& resources) {
  std::vector<Client*> tables;
  for (auto& resource : resources) {
    const auto handle =
        context->input(tables.size()).flat<tf::ResourceHandle>();
    CARLS_RETURN_IF_ERROR(
        CheckRange("The size of an input", handle.size(), 1, 1));
    CARLS_RETURN_IF_ERROR(tf::LookupResource(context, handle(0), &resource));
    if (resource->remote() != nullptr) CARLS_RETURN_IF_ERROR(ClaimGrpc());
    tables.push_back(&resource->table());
  }
  if (absl::flat_hash_set<Client*>(tables.begin(), tables.end()).size() <
      tables.size())
    return Invalid("The tables of a version must be distinct.");
  return tables;
}

// The other inputs and the outputs have an entry for each table. See
// calls::Succession and SaveJointly.
REGISTER_OP("CarlsSaveVersion")
    .Input("tables: count * resource")
    .Input("paths: string")
    .Input("marks: int64")
    .Input("since: int64")
    .Input("spent: int64")
    .Output("sizes: int64")
    .Output("whole: bool")
    .Attr("count: int >= 1")
    .Attr("optimizer_state: bool")
    .SetShapeFn(VectorOutputs);

class SaveVersionOp : public FileOp {
 public:
  explicit SaveVersionOp(tf::OpKernelConstruction* context) : FileOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("count", &count_));
    OP_REQUIRES_OK(context,
                   context->GetAttr("optimizer_state", &optimizer_state_));
  }

 private:
  absl::Status Run(tf::OpKernelContext* context) const override {
    for (int i = count_; i < context->num_inputs(); ++i)
      CARLS_RETURN_IF_ERROR(CheckRange("The size of an input",
                                       context->input(i).NumElements(), count_,
                                       count_));
    TableResources resources(count_);
    CARLS_ASSIGN_OR_RETURN(const auto tables, FindTables(context, resources));
    const auto paths = Values<tf::tstring>(context->input(count_));
    const auto number = [&](int input, size_t i) {
      return Values<int64_t>(context->input(count_ + input))[i];
    };
    tf::Tensor *sizes, *whole;
    CARLS_RETURN_IF_ERROR(context->allocate_output(0, {count_}, &sizes));
    CARLS_RETURN_IF_ERROR(context->allocate_output(1, {count_}, &whole));
    const auto write = [&](size_t i, SaveOne save) -> absl::Status {
      CARLS_RETURN_IF_ERROR(WriteAtomically(paths[i], [&](ByteSink sink) {
        return save(
            {number(1, i), number(2, i), number(3, i), optimizer_state_}, sink);
      }));
      CARLS_ASSIGN_OR_RETURN(const auto file, OpenFile(paths[i]));
      CARLS_ASSIGN_OR_RETURN(const FileHeader header, ReadHeader(*file));
      sizes->flat<int64_t>()(i) = file->size();
      whole->flat<bool>()(i) = !header.base;
      return absl::OkStatus();
    };
    Interruptible call(IsInGraph(context));
    return SaveJointly(
        tables,
        [&](size_t i, SaveOne save) {
          return Guarded([&] { return write(i, save); });
        },
        IntraOpThreads(context, &call.cancellation()));
  }

  int count_;
  bool optimizer_state_;
};
CARLS_REGISTER_KERNEL("CarlsSaveVersion", SaveVersionOp);

// Fails unless the file has this mark, and with `verify` all its checksums
// hold.
REGISTER_OP("CarlsCheckFile")
    .Input("path: string")
    .Input("mark: int64")
    .Attr("verify: bool")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::NoOutputs);

class CheckFileOp : public FileOp {
 public:
  explicit CheckFileOp(tf::OpKernelConstruction* context) : FileOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("verify", &verify_));
  }

 private:
  absl::Status Run(tf::OpKernelContext* context) const override {
    const auto path = Values<tf::tstring>(context->input(0));
    const auto mark = Values<int64_t>(context->input(1));
    if (path.size() != 1 || mark.size() != 1)
      return Invalid("path and mark must be scalars.");
    CARLS_ASSIGN_OR_RETURN(const auto file, OpenFile(path[0]));
    Interruptible call(IsInGraph(context));
    return CheckMark(*file, mark[0], verify_,
                     IntraOpThreads(context, &call.cancellation()));
  }

  bool verify_;
};
CARLS_REGISTER_KERNEL("CarlsCheckFile", CheckFileOp);

// The files are the links of calls::Restore.
REGISTER_OP("CarlsRestoreVersion")
    .Input("table: resource")
    .Input("paths: string")
    .Attr("optimizer_state: bool")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class RestoreVersionOp : public TableOp {
 public:
  explicit RestoreVersionOp(tf::OpKernelConstruction* context)
      : TableOp(context) {
    OP_REQUIRES_OK(context,
                   context->GetAttr("optimizer_state", &optimizer_state_));
  }

 private:
  absl::Status Run(const Call& call) const override {
    const auto paths = Values<tf::tstring>(call.input(1));
    CARLS_ASSIGN_OR_RETURN(const Chain chain,
                           OpenChain({paths.begin(), paths.end()}));
    return call.table().Restore({*chain.source, optimizer_state_, chain.links},
                                call.threads());
  }

  bool optimizer_state_;
};
CARLS_REGISTER_KERNEL("CarlsRestoreVersion", RestoreVersionOp);

// The same for local tables of one process, which all change at one instant or
// not at all. Each has a vector of paths.
REGISTER_OP("CarlsRestoreJointly")
    .Input("tables: count * resource")
    .Input("paths: count * string")
    .Attr("count: int >= 1")
    .Attr("optimizer_state: bool")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class RestoreJointlyOp : public FileOp {
 public:
  explicit RestoreJointlyOp(tf::OpKernelConstruction* context)
      : FileOp(context) {
    OP_REQUIRES_OK(context,
                   context->GetAttr("optimizer_state", &optimizer_state_));
  }

 private:
  absl::Status Run(tf::OpKernelContext* context) const override {
    TableResources resources(context->num_inputs() / 2);
    CARLS_ASSIGN_OR_RETURN(const auto tables, FindTables(context, resources));
    const auto read = [&](size_t i, RestoreOne restore) -> absl::Status {
      if (resources[i]->remote()) return Invalid("The tables must be local.");
      const auto paths = Values<tf::tstring>(context->input(tables.size() + i));
      CARLS_ASSIGN_OR_RETURN(const Chain chain,
                             OpenChain({paths.begin(), paths.end()}));
      return restore({*chain.source, optimizer_state_, chain.links});
    };
    return RestoreJointly(
        tables,
        [&](size_t i, RestoreOne restore) {
          return Guarded([&] { return read(i, restore); });
        },
        IntraOpThreads(context, nullptr));
  }

  bool optimizer_state_;
};
CARLS_REGISTER_KERNEL("CarlsRestoreJointly", RestoreJointlyOp);

// Fails if the table would refuse a key or a value of one of these files.
REGISTER_OP("CarlsCheckRows")
    .Input("table: resource")
    .Input("paths: string")
    .SetShapeFn(tf::shape_inference::NoOutputs);

class CheckRowsOp : public LongTableOp {
 public:
  using LongTableOp::LongTableOp;

 private:
  absl::Status Run(const Call& call) const override {
    TableOptions options = call.table().options();
    options.shard = {};
    for (const tf::tstring& path : Values<tf::tstring>(call.input(1))) {
      CARLS_ASSIGN_OR_RETURN(const auto file, OpenFile(path));
      CARLS_RETURN_IF_ERROR(
          ReadTable(*file, options, false, call.threads()).status());
    }
    return absl::OkStatus();
  }
};
CARLS_REGISTER_KERNEL("CarlsCheckRows", CheckRowsOp);

// What names the table on its server, for all clients and through restarts. It
// is 0 for a table in this process.
REGISTER_OP("CarlsServerTableId")
    .Input("table: resource")
    .Output("id: int64")
    .SetShapeFn(tf::shape_inference::ScalarShape);

class ServerTableIdOp : public TableOp {
 public:
  using TableOp::TableOp;

 private:
  absl::Status Run(const Call& call) const override {
    const RemoteStore* remote = call.resource().remote();
    return call.OutputScalar<int64_t>(0, remote ? remote->table_id() : 0);
  }
};
CARLS_REGISTER_KERNEL("CarlsServerTableId", ServerTableIdOp);

}  // namespace
}  // namespace carls
