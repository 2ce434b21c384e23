// What all ops on a table share.
#pragma once

#include <atomic>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "kernels/client/waiting_step.h"
#include "kernels/ops/tensors.h"
#include "kernels/remote/remote_store.h"
#include "kernels/store/local_store.h"
#include "kernels/table/table.h"
#include "tensorflow/core/framework/resource_base.h"

namespace carls {

// The first input of a TableOp is one of these two.
inline const Specs kTable = {"table: resource"};
inline const Specs kTables = {"tables: table_count * resource"};
inline const Specs kTableCount = {"table_count: int >= 1"};

// The last input of an op that may train: a Ticket for each table that it
// trains. Graphs from before there were tickets have none.
inline const Specs kTicket = {"ticket: tickets * int64"};
inline const Specs kTicketCount = {"tickets: int >= 0 = 0"};
// A gradient op's. Only those graphs use its `thread` and `loss_scale`.
inline const Specs kGradientInputs = {"thread: threads * int64", kTicket[0]};
inline const Specs kGradientAttrs = {"threads: int >= 0 = 0", kTicketCount[0]};

// What a table's handle refers to.
struct TableResource : tf::ResourceBase {
  // An empty address means this process.
  TableResource(const TableOptions& options, Table::Role role,
                const std::string& address, int64_t timeout_ms);
  std::string DebugString() const override;

  static inline std::atomic<bool> any_was_remote = false;
  Table table;
};

using TableResources =
    absl::InlinedVector<tf::core::RefCountPtr<TableResource>, 1>;

// One execution of an op, on one of its tables: the first, unless On says
// otherwise.
class Call : public Tensors {
 public:
  Call(tf::OpKernelContext* context, const TableResources& all,
       Cancellation* cancellation, size_t table = 0)
      : Tensors(context, all[table]->table.options(), cancellation),
        all_(all),
        resource_(*all[table]) {}

  size_t table_count() const { return all_.size(); }
  Call On(size_t table) const {
    return {context(), all_, threads().cancellation(), table};
  }
  Table& table(size_t place) const { return all_[place]->table; }
  Table& table() const { return resource_.table; }
  Client& client() const { return table().client(); }

  // Runs one of store/calls.h, after the step that is due.
  template <class StoreCall>
  void Run(StoreCall&& call) const {
    table().Run(call, threads());
  }
  // Applies the steps of all its tables that are `wanted`, whichever fail.
  void FlushAll(absl::FunctionRef<bool(size_t table)> wanted = [](size_t) {
    return true;
  }) const;
  // Flushes a table in this process, and fails for a remote one.
  LocalStore& local() const;
  // Fails for a local table.
  RemoteStore& remote() const;

  // What unknown keys read as, by the attribute `unknown`.
  Unknown ReadUnknown() const;
  // Hands a gradient to the table. Returns the anchor's gradient, which is zero
  // if there is a ticket.
  float Queue(Gradient gradient, size_t ticket = 0) const;

 private:
  std::optional<Ticket> ReadTicket(size_t place = 0) const;

  const TableResources& all_;
  TableResource& resource_;
};

// The tables that hold a staged gradient whose ticket has no id. They leave
// the list.
TableResources TakeTablesWithStrays();

// An op whose first input is a table, or `table_count` of them. In a graph, a
// call to a server waits on a thread of ours and holds none of TensorFlow's.
class TableOp : public tf::AsyncOpKernel {
 public:
  using Execution = Call;

  explicit TableOp(tf::OpKernelConstruction* context) : AsyncOpKernel(context) {
    tf::TryGetNodeAttr(def(), "table_count", &table_count_);
  }

  // After an asynchronous op the executor changes threads, which a process with
  // only local tables need not pay for.
  tf::AsyncOpKernel* AsAsync() final {
    return TableResource::any_was_remote ? this : nullptr;
  }
  void Compute(tf::OpKernelContext* context) final;
  void ComputeAsync(tf::OpKernelContext* context, DoneCallback done) final;

 protected:
  int table_count() const { return table_count_; }

 private:
  void RunOn(tf::OpKernelContext* context,
             const TableResources& resources) const;
  // Whether Ctrl-C may end it on a local table, as it may any call to a server.
  virtual bool IsLong(const TableOptions&) const { return false; }
  virtual void Run(const Call& call) const = 0;

  int table_count_ = 1;
};

// One that may take long, and changes nothing if it is cancelled.
struct LongTableOp : TableOp {
  using TableOp::TableOp;
  bool IsLong(const TableOptions&) const override { return true; }
};

// One that draws rows. Parsing its sampler would show in a small call.
struct SamplingOp : TableOp {
  using TableOp::TableOp;
  const Sampler sampler = SamplerAttr(def());
};

}  // namespace carls
