#include "kernels/table/table.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/table/file_header.h"
#include "kernels/table/status.h"
#include "kernels/table/waiting_norm.h"

namespace carls {

absl::StatusOr<Store*> Table::Current(const Threads& threads) {
  CARLS_RETURN_IF_ERROR(auto_apply_ ? ApplyWaiting(1, threads)
                                    : store_->Settle(threads));
  return store_.get();
}

absl::Status Table::ApplyWaiting(float scale, const Threads& threads) {
  CARLS_RETURN_IF_ERROR(CheckFinite("scale", scale));
  absl::MutexLock lock(apply_mutex_);
  const std::vector<Gradient> gradients = waiting_.Exchange();
  if (gradients.empty()) return store_->Settle(threads);
  return store_->Apply(
      {gradients, scale,
       std::exchange(wants_report_, false) ? &report_ : nullptr},
      threads);
}

absl::StatusOr<double> Table::WaitingNorm(const Threads& threads) {
  absl::StatusOr<double> norm;
  waiting_.Read([&](absl::Span<const Gradient> gradients) {
    norm = NormOfSum(gradients, options_.dim, *store_, threads);
  });
  return norm;
}

absl::StatusOr<StepReport> Table::ExchangeReport(bool want_next,
                                                 const Threads& threads) {
  CARLS_RETURN_IF_ERROR(Current(threads).status());
  absl::MutexLock lock(apply_mutex_);
  wants_report_ = want_next;
  return std::exchange(report_, {});
}

absl::Status Table::Save(ByteSink sink, const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(Store * store, Current(threads));
  if (auto_apply_) return store->Save({}, sink, threads);
  absl::MutexLock lock(apply_mutex_);
  ClientState client = {false, {}};
  waiting_.Read([&](absl::Span<const Gradient> gradients) {
    client.waiting = PackGradients(gradients);
  });
  return store->Save(client, sink, threads);
}

absl::Status Table::Restore(const ByteSource& source, bool optimizer_state,
                            const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(Store * store, Current(threads));
  CARLS_ASSIGN_OR_RETURN(const FileHeader header, ReadHeader(source));
  CARLS_RETURN_IF_ERROR(CheckFit(source, header, options_, optimizer_state));
  auto saved = UnpackGradients(optimizer_state ? header.client.waiting : "",
                               options_, threads);
  if (!saved.ok())
    return source.Damaged(
        absl::StrCat("its waiting gradients cannot be applied (",
                     saved.status().message(), ")"));
  // With auto_apply, readers take this lock, and there is nothing to replace.
  absl::MutexLockMaybe lock(auto_apply_ ? nullptr : &apply_mutex_);
  CARLS_RETURN_IF_ERROR(store->Restore(source, optimizer_state, threads));
  if (!auto_apply_ || !saved->empty()) waiting_.Exchange(*std::move(saved));
  return absl::OkStatus();
}

}  // namespace carls
