// What all ops on a table share.
#pragma once

#include <optional>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "kernels/base/cancellation.h"
#include "kernels/client/client.h"
#include "kernels/client/ticket.h"
#include "kernels/io/guarded.h"
#include "kernels/model/gradient.h"
#include "kernels/model/options.h"
#include "kernels/ops/table_resource.h"
#include "kernels/ops/tensors.h"
#include "kernels/remote/remote_store.h"
#include "kernels/store/local_store.h"

namespace carls {

// The last input of an op that may train: a Ticket for each table that it
// trains. Graphs from before there were tickets have none.
#define CARLS_TICKET_INPUT \
  Input("ticket: tickets * int64").Attr("tickets: int >= 0 = 0")
// Only those graphs use `thread` and `loss_scale`.
#define CARLS_GRADIENT_INPUTS        \
  Input("thread: threads * int64")   \
      .Attr("threads: int >= 0 = 0") \
      .CARLS_TICKET_INPUT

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

  Client& table() const { return resource_.table(); }
  absl::Status Flush() const { return table().Flush(threads()); }
  // Flushes all of the op's tables, whichever fail.
  absl::Status FlushAll() const;
  // Runs one of store/calls.h, after the step that is due.
  template <class StoreCall>
  absl::Status Run(StoreCall&& call) const {
    return table().Run(call, threads());
  }
  // Flushes a table in this process, and fails for a remote one.
  absl::StatusOr<LocalStore*> local() const;
  // Fails for a local table.
  absl::StatusOr<RemoteStore*> remote() const;

  // For an op with CARLS_TICKET_INPUT.
  absl::StatusOr<std::optional<Ticket>> ReadTicket(size_t place = 0) const;
  // What unknown keys read as, by the attribute `unknown`.
  absl::StatusOr<Unknown> ReadUnknown(absl::string_view attribute) const;

  // Hands a gradient to the table. Returns the anchor's gradient, which is zero
  // if there is a ticket.
  absl::StatusOr<float> Queue(Gradient gradient, size_t ticket = 0) const;

 private:
  const TableResources& all_;
  TableResource& resource_;
};

absl::Status FlushTables(const TableResources& resources,
                         const Threads& threads);

// The tables that hold a staged gradient whose ticket has no id. They leave
// the list.
TableResources TakeTablesWithStrays();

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
