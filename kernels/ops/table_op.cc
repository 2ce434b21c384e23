#include "kernels/ops/table_op.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "absl/algorithm/container.h"
#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "kernels/io/interrupts.h"
#include "kernels/platform/guarded.h"
#include "kernels/remote/bundle.h"
#include "kernels/service/transport.h"
#include "tensorflow/core/framework/cancellation.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/platform/unbounded_work_queue.h"

namespace carls {
namespace {

// Those of an op's first inputs.
TableResources FindTables(tf::OpKernelContext* context, int count) {
  TableResources resources(count);
  for (int i = 0; i < count; ++i) {
    const tf::Tensor& handle = context->input(i);
    if (handle.NumElements() != 1)
      Refuse("table has shape ", handle.shape().DebugString(),
             ", but must be one handle.");
    Raise(tf::LookupResource(context, handle.flat<tf::ResourceHandle>()(0),
                             &resources[i]));
  }
  return resources;
}

bool AnyIsRemote(const TableResources& resources) {
  return absl::c_any_of(resources, [](const auto& resource) {
    return resource->table.remote() != nullptr;
  });
}

// A stored graph's gradient trains at the table's next call. One that is not
// finite under loss scaling is routine, and the NaN tells Keras. A shard gets a
// negative scale if any shard's part is not finite, and leaves the error to the
// caller, since it could keep the others from discarding theirs.
float QueueWithoutTicket(const Call& call, Gradient gradient) {
  const float scale = call.Values("loss_scale", 1)[0];
  gradient.Measure(call.threads());
  if (scale > 1) gradient.Scale(1 / scale, call.threads());
  const absl::Status finite =
      StatusOf([&] { gradient.CheckFinite(call.options().name); });
  bool sharded = false;
  tf::TryGetNodeAttr(call.context()->op_kernel().def(), "sharded", &sharded);
  const bool discards = sharded && scale < 0;
  if (finite.ok() && !discards) {
    std::vector<Gradient> one;
    one.push_back(std::move(gradient));
    call.client().waiting().Wait(std::move(one));
    return 0;
  }
  call.client().waiting().DiscardOf(0);
  if (scale > 1 || (discards && scale < -1)) return NAN;
  if (discards) return INFINITY;
  throw Failure(finite);
}

ABSL_CONST_INIT absl::Mutex strays_mutex(absl::kConstInit);

TableResources& Strays() {
  static auto* const tables = new TableResources;
  return *tables;
}

}  // namespace

TableResource::TableResource(const TableOptions& options, Table::Role role,
                             const std::string& address, int64_t timeout_ms)
    : table(address.empty() ? Table(options, role)
                            : Table(options, role, address, timeout_ms)) {
  if (table.remote()) any_was_remote = true;
}

std::string TableResource::DebugString() const {
  return absl::StrCat("Table \"", table.options().name, "\"");
}

void Call::FlushAll(absl::FunctionRef<bool(size_t table)> wanted) const {
  std::vector<Client*> local;
  std::vector<Bundle::Task> remote;
  absl::flat_hash_set<Client*> seen;
  for (size_t t = 0; t < table_count(); ++t) {
    Client* client = &table(t).client();
    if (!wanted(t) || !seen.insert(client).second) continue;
    if (table(t).remote()) {
      remote.push_back({client, table(t).remote(), nullptr});
    } else {
      local.push_back(client);
    }
  }
  // A few tables use the threads better one at a time.
  constexpr size_t kTablesWorthAThread = 4;
  const absl::Status flushed =
      threads().TryEach(local.size(), kTablesWorthAThread,
                        [&](size_t t) { local[t]->Flush(threads()); });
  Bundle::RunAll(remote, threads());
  Raise(flushed);
}

LocalStore& Call::local() const {
  if (!table().local()) Refuse(resource_.DebugString(), " is on a server.");
  client().Flush(threads());
  return *table().local();
}

RemoteStore& Call::remote() const {
  if (!table().remote())
    Refuse(resource_.DebugString(), " is not on a server.");
  return *table().remote();
}

std::optional<Ticket> Call::ReadTicket(size_t place) const {
  if (list("ticket").size() == 0) return std::nullopt;
  const auto tickets = Values<int64_t>("ticket");
  if (tickets.empty()) Refuse("ticket is empty.");
  return Ticket{tickets[std::min(place, tickets.size() - 1)]};
}

Unknown Call::ReadUnknown() const {
  const std::string attribute = Attr("unknown");
  const bool initial = attribute == "by_ticket"
                           ? ReadTicket().value_or(Ticket()).recorded()
                           : attribute == "initial_value";
  return initial ? Unknown::kInitialValue : Unknown::kMean;
}

float Call::Queue(Gradient gradient, size_t place) const {
  const std::optional<Ticket> ticket = ReadTicket(place);
  if (!ticket) return QueueWithoutTicket(*this, std::move(gradient));
  if (ticket->frozen()) return 0;
  client().waiting().Stage(*ticket, std::move(gradient), threads());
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

void TableOp::RunOn(tf::OpKernelContext* context,
                    const TableResources& resources) const {
  const bool remote = AnyIsRemote(resources);
  if (!remote && !IsLong(resources[0]->table.options()))
    return Run(Call(context, resources, nullptr));
  if (remote) ClaimGrpc();
  Interruptible interruptible(IsInGraph(context));
  Cancellation& cancellation = interruptible.cancellation();
  const Call call(context, resources, &cancellation);
  tf::CancellationManager* manager = context->cancellation_manager();
  if (!remote || manager == nullptr) return Run(call);
  const tf::CancellationToken token = manager->get_cancellation_token();
  if (!manager->RegisterCallback(token, [&] { cancellation.Cancel(); }))
    cancellation.Cancel();
  const absl::Cleanup deregister = [&] { manager->DeregisterCallback(token); };
  Run(call);
}

void TableOp::Compute(tf::OpKernelContext* context) {
  context->SetStatus(
      Guarded([&] { RunOn(context, FindTables(context, table_count_)); }));
}

void TableOp::ComputeAsync(tf::OpKernelContext* context, DoneCallback done) {
  const auto resources = std::make_shared<TableResources>();
  OP_REQUIRES_OK_ASYNC(
      context, Guarded([&] { *resources = FindTables(context, table_count_); }),
      done);
  const auto run = [this, context, resources, done = std::move(done)] {
    context->SetStatus(Guarded([&] { RunOn(context, *resources); }));
    resources->clear();
    done();
  };
  if (!AnyIsRemote(*resources) || IsForkedFromGrpc()) return run();
  static auto* const waiters =
      new tsl::UnboundedWorkQueue(tf::Env::Default(), "carls_client");
  waiters->Schedule(run);
}

}  // namespace carls
