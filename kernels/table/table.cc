#include "kernels/table/table.h"

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "kernels/table/file_header.h"
#include "kernels/table/status.h"
#include "kernels/table/update.h"

namespace carls {
namespace {

double NormOfSum(absl::Span<const Gradient> gradients, size_t dim,
                 const Threads& threads) {
  // Numbers for fingerprints stand in for rows.
  absl::flat_hash_map<uint64_t, RowId> numbers;
  const auto number = [&](uint64_t fingerprint) {
    return numbers.try_emplace(fingerprint, numbers.size()).first->second;
  };
  std::vector<PlacedTerms> terms;
  for (const Gradient& gradient : gradients) {
    const Keys keys = gradient.keys.keys();
    Buffer<RowId> own(keys.size()), others(gradient.refs.size());
    for (size_t i = 0; i < own.size(); ++i)
      own[i] = number(Fingerprint(keys[i]));
    for (size_t i = 0; i < others.size(); ++i)
      others[i] = gradient.refs[i].row == kNoRow
                      ? kNoRow
                      : number(gradient.refs[i].fingerprint);
    terms.push_back(
        {gradient.vectors.data(), gradient.key_terms, std::move(own)});
    terms.push_back(
        {gradient.vectors.data(), gradient.ref_terms, std::move(others)});
  }
  return Update(nullptr, dim, terms, threads).Norm(SumOfBounds(gradients));
}

}  // namespace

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

double Table::WaitingNorm(const Threads& threads) {
  double norm;
  waiting_.Read([&](absl::Span<const Gradient> gradients) {
    norm = NormOfSum(gradients, options_.dim, threads);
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
