#include "kernels/ops/table_op.h"

#include <limits>
#include <memory>

#include "absl/algorithm/container.h"
#include "kernels/base/status.h"
#include "kernels/io/guarded.h"
#include "kernels/io/interrupts.h"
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

}  // namespace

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

absl::StatusOr<Sender> Call::ReadSender() const {
  Sender sender = {threads().run()};
  if (const int last = input_count() - 1; input(last).dtype() == tf::DT_INT64) {
    CARLS_ASSIGN_OR_RETURN(sender.thread, ReadScalar<int64_t>(last, "thread"));
  }
  return sender;
}

absl::Status Call::Queue(Gradient gradient, int scale,
                         int anchor_gradient) const {
  CARLS_ASSIGN_OR_RETURN(const float loss_scale,
                         ReadScalar<float>(scale, "loss_scale"));
  CARLS_ASSIGN_OR_RETURN(const Sender sender, ReadSender());
  CARLS_ASSIGN_OR_RETURN(const bool queued, table().waiting().Queue(
                                                std::move(gradient), loss_scale,
                                                sender, threads()));
  return OutputScalar(anchor_gradient,
                      queued ? 0 : std::numeric_limits<float>::quiet_NaN());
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
