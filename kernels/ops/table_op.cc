#include "kernels/ops/table_op.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "kernels/base/status.h"
#include "kernels/io/guarded.h"
#include "kernels/io/interrupts.h"
#include "kernels/remote/bundle.h"
#include "kernels/service/forks.h"
#include "tensorflow/core/framework/cancellation.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/platform/unbounded_work_queue.h"

namespace carls {
namespace {

absl::StatusOr<TableResources> FindTables(tf::OpKernelContext* context,
                                          int count) {
  TableResources resources(count);
  for (int i = 0; i < count; ++i) {
    const tf::Tensor& handle = context->input(i);
    if (handle.NumElements() != 1) {
      return Invalid("table has shape ", handle.shape().DebugString(),
                     ", but must be one handle.");
    }
    CARLS_RETURN_IF_ERROR(tf::LookupResource(
        context, handle.flat<tf::ResourceHandle>()(0), &resources[i]));
  }
  return resources;
}

bool AnyIsRemote(const TableResources& resources) {
  return absl::c_any_of(resources, [](const auto& resource) {
    return resource->remote() != nullptr;
  });
}

// A stored graph's gradient trains at the table's next call. One that is not
// finite under loss scaling is routine, and the NaN tells Keras. A shard gets a
// negative scale if any shard's part is not finite, and leaves the error to the
// caller, since it could keep the others from discarding theirs.
absl::StatusOr<float> QueueWithoutTicket(tf::OpKernelContext* context,
                                         const Call& call, Gradient gradient) {
  const tf::Tensor* given;
  CARLS_RETURN_IF_ERROR(context->input("loss_scale", &given));
  if (given->NumElements() != 1) return Invalid("loss_scale must be a scalar.");
  const float scale = Values<float>(*given)[0];
  if (scale > 1) gradient.Scale(1 / scale);
  gradient.Measure(call.threads());
  const absl::Status finite = gradient.CheckFinite(call.options().name);
  bool sharded = false;
  tf::TryGetNodeAttr(context->op_kernel().def(), "sharded", &sharded);
  const bool discards = sharded && scale < 0;
  if (finite.ok() && !discards) {
    std::vector<Gradient> one;
    one.push_back(std::move(gradient));
    call.table().waiting().Wait(std::move(one));
    return 0;
  }
  call.table().waiting().DiscardOf(0);
  if (scale > 1 || (discards && scale < -1)) return NAN;
  if (discards) return INFINITY;
  return finite;
}

ABSL_CONST_INIT absl::Mutex strays_mutex(absl::kConstInit);

TableResources& Strays() {
  static auto* const tables = new TableResources;
  return *tables;
}

}  // namespace

absl::Status Call::FlushAll() const { return FlushTables(all_, threads()); }

absl::Status FlushTables(const TableResources& resources,
                         const Threads& threads) {
  std::vector<Client*> local;
  std::vector<Bundle::Task> remote;
  absl::flat_hash_set<Client*> seen;
  for (const auto& resource : resources) {
    Client* table = &resource->table();
    if (!seen.insert(table).second) continue;
    if (resource->remote()) {
      remote.push_back({table, resource->remote(), nullptr});
    } else {
      local.push_back(table);
    }
  }
  // A few tables use the threads better one at a time.
  constexpr size_t kTablesWorthAThread = 4;
  std::vector<absl::Status> results(local.size());
  threads.For(local.size(), kTablesWorthAThread, [&](size_t begin, size_t end) {
    for (size_t t = begin; t < end; ++t) results[t] = local[t]->Flush(threads);
  });
  absl::Status status = Bundle::RunAll(remote, threads);
  for (const absl::Status& result : results) status.Update(result);
  return status;
}

absl::StatusOr<LocalStore*> Call::local() const {
  if (resource_.local() == nullptr)
    return Invalid("Table \"", options().name, "\" is on a server.");
  CARLS_RETURN_IF_ERROR(Flush());
  return resource_.local();
}

absl::StatusOr<RemoteStore*> Call::remote() const {
  if (resource_.remote() != nullptr) return resource_.remote();
  return Invalid("Table \"", options().name, "\" is not on a server.");
}

absl::StatusOr<std::optional<Ticket>> Call::ReadTicket(size_t place) const {
  tf::OpInputList given;
  CARLS_RETURN_IF_ERROR(context()->input_list("ticket", &given));
  if (given.size() == 0) return std::nullopt;
  const auto tickets = Values<int64_t>(given[0]);
  if (tickets.empty()) return Invalid("ticket is empty.");
  return Ticket{tickets[std::min(place, tickets.size() - 1)]};
}

absl::StatusOr<Unknown> Call::ReadUnknown(absl::string_view attribute) const {
  bool initial = attribute == "initial_value";
  if (attribute == "by_ticket") {
    CARLS_ASSIGN_OR_RETURN(const auto ticket, ReadTicket());
    initial = ticket && ticket->recorded();
  }
  return initial ? Unknown::kInitialValue : Unknown::kMean;
}

absl::StatusOr<float> Call::Queue(Gradient gradient, size_t place) const {
  CARLS_ASSIGN_OR_RETURN(const auto ticket, ReadTicket(place));
  if (!ticket) return QueueWithoutTicket(context(), *this, std::move(gradient));
  if (ticket->frozen()) return 0;
  table().waiting().Stage(*ticket, std::move(gradient), threads());
  if (ticket->id() == 0) {
    absl::MutexLock lock(strays_mutex);
    if (absl::c_none_of(Strays(), [&](const auto& listed) {
          return listed.get() == &resource_;
        })) {
      resource_.Ref();
      Strays().emplace_back(&resource_);
    }
  }
  return 0;
}

TableResources TakeTablesWithStrays() {
  absl::MutexLock lock(strays_mutex);
  return std::exchange(Strays(), {});
}

absl::Status TableOp::RunOn(tf::OpKernelContext* context,
                            const TableResources& resources) const {
  const bool remote = AnyIsRemote(resources);
  if (!remote && !IsLong(resources[0]->table().options()))
    return Guarded([&] { return Run(Call(context, resources, nullptr)); });
  if (remote) CARLS_RETURN_IF_ERROR(ClaimGrpc());
  Interruptible interruptible(IsInGraph(context));
  Cancellation& cancellation = interruptible.cancellation();
  const auto run = [&] { return Run(Call(context, resources, &cancellation)); };
  tf::CancellationManager* manager = context->cancellation_manager();
  if (!remote || manager == nullptr) return Guarded(run);
  const tf::CancellationToken token = manager->get_cancellation_token();
  if (!manager->RegisterCallback(token, [&] { cancellation.Cancel(); }))
    cancellation.Cancel();
  const absl::Status status = Guarded(run);
  manager->DeregisterCallback(token);
  return status;
}

void TableOp::Compute(tf::OpKernelContext* context) {
  // Not OP_REQUIRES, which aborts in a kernel that can be asynchronous.
  const auto found = FindTables(context, table_count_);
  context->SetStatus(found.ok() ? RunOn(context, *found) : found.status());
}

void TableOp::ComputeAsync(tf::OpKernelContext* context, DoneCallback done) {
  auto found = FindTables(context, table_count_);
  OP_REQUIRES_OK_ASYNC(context, found.status(), done);
  const auto resources = std::make_shared<TableResources>(*std::move(found));
  const auto run = [this, context, resources, done = std::move(done)] {
    context->SetStatus(RunOn(context, *resources));
    resources->clear();
    done();
  };
  if (!AnyIsRemote(*resources) || IsForkedFromGrpc()) return run();
  static auto* const waiters =
      new tsl::UnboundedWorkQueue(tf::Env::Default(), "carls_client");
  waiters->Schedule(run);
}

}  // namespace carls
