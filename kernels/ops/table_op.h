// What all ops on a table share.
#ifndef CARLS_KERNELS_OPS_TABLE_OP_H_
#define CARLS_KERNELS_OPS_TABLE_OP_H_

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "kernels/base/cancellation.h"
#include "kernels/client/table.h"
#include "kernels/io/guarded.h"
#include "kernels/model/gradient.h"
#include "kernels/model/options.h"
#include "kernels/ops/table_resource.h"
#include "kernels/ops/tensors.h"
#include "kernels/remote/remote_store.h"
#include "kernels/store/local_store.h"

namespace carls {

// A gradient op's last input: the number of the thread that asked for the
// backward pass, if it is known. Ops run on threads of TensorFlow's choosing.
#define CARLS_THREAD_INPUT \
  Input("thread: threads * int64").Attr("threads: int >= 0 = 0")

using TableResources =
    absl::InlinedVector<tf::core::RefCountPtr<TableResource>, 1>;

// One execution of an op, on one of its tables: the first, unless On says
// otherwise.
class Call : public Tensors {
 public:
  Call(tf::OpKernelContext* context, const TableResources& all,
       Cancellation* cancellation, size_t table = 0)
      : Tensors(context, all[table]->table().options(), cancellation),
        all_(all),
        resource_(*all[table]) {}

  size_t table_count() const { return all_.size(); }
  Call On(size_t table) const {
    return {context(), all_, threads().cancellation(), table};
  }
  TableResource& resource() const { return resource_; }

  Table& table() const { return resource_.table(); }
  absl::Status Flush() const { return table().Flush(threads()); }
  // Runs one of store/calls.h, after the step that is due.
  template <class StoreCall>
  absl::Status Run(StoreCall&& call) const {
    return table().Run(call, threads());
  }
  // Flushes a table in this process, and fails for a remote one.
  absl::StatusOr<LocalStore*> local() const;
  // Fails for a local table.
  absl::StatusOr<RemoteStore*> remote() const;

  // For an op with CARLS_THREAD_INPUT.
  absl::StatusOr<Sender> ReadSender() const;

  // Queues a gradient whose loss scale is the input `scale`, and outputs the
  // anchor's gradient: zero, or NaN if the step overflowed and is skipped.
  absl::Status Queue(Gradient gradient, int scale, int anchor_gradient) const;

 private:
  const TableResources& all_;
  TableResource& resource_;
};

// An op whose first input is a table, or `table_count` of them. In a graph, a
// call to a server waits on a thread of ours and holds none of TensorFlow's.
class TableOp : public tf::AsyncOpKernel {
 public:
  explicit TableOp(tf::OpKernelConstruction* context) : AsyncOpKernel(context) {
    tf::TryGetNodeAttr(def(), "table_count", &table_count_);
  }

  // After an asynchronous op the executor changes threads, which a process with
  // only local tables need not pay for.
  tf::AsyncOpKernel* AsAsync() final {
    return TableResource::AnyWasRemote() ? this : nullptr;
  }
  void Compute(tf::OpKernelContext* context) final;
  void ComputeAsync(tf::OpKernelContext* context, DoneCallback done) final;

 protected:
  int table_count() const { return table_count_; }

 private:
  absl::Status RunOn(tf::OpKernelContext* context,
                     const TableResources& resources) const;
  // Whether Ctrl-C may end it on a local table, as it may any call to a server.
  virtual bool IsLong(const TableOptions&) const { return false; }
  virtual absl::Status Run(const Call& call) const = 0;

  int table_count_ = 1;
};

// One that may take long, and changes nothing if it is cancelled.
class LongTableOp : public TableOp {
 public:
  using TableOp::TableOp;

 private:
  bool IsLong(const TableOptions&) const override { return true; }
};

// An op that is not on one table, which reports a failure as TableOp does.
class FileOp : public tf::OpKernel {
 public:
  explicit FileOp(tf::OpKernelConstruction* context) : OpKernel(context) {}

  void Compute(tf::OpKernelContext* context) final {
    context->SetStatus(Guarded([&] { return Run(context); }));
  }

 private:
  virtual absl::Status Run(tf::OpKernelContext* context) const = 0;
};

}  // namespace carls

#endif  // CARLS_KERNELS_OPS_TABLE_OP_H_
