#include "kernels/store/local_store.h"

#include "absl/cleanup/cleanup.h"
#include "kernels/rows/record_file.h"

namespace carls {
namespace {

template <class Call, class... Listed>
constexpr bool kIsOneOf = (std::is_same_v<Call, Listed> || ...);

}  // namespace

LocalStore::LocalStore(TableOptions options, std::shared_ptr<Budget> budget)
    : options_(Backed(std::move(options))),
      progress_{options_.seed, 0, 0, 0, options_.optimizer.learning_rate},
      rows_(options_, progress_,
            options_.disk ? options_.disk->budget() : std::move(budget),
            {&trees_, &index_, &popularity_, &lineage_}) {}

void LocalStore::Dispatch(calls::Any call, const Threads& threads) {
  // Also after a failure, since the call may have read rows by then.
  const absl::Cleanup settle = [&] {
    if (options_.disk)
      AfterCall(call.index() >= std::variant_size_v<calls::Read>);
  };
  if (options_.disk) BeforeCall(call, threads);
  std::visit([&](auto* chosen) { Do(*chosen, threads); }, call);
}

// The list is a guess, as other threads may come before the call does. The call
// then reads what it still lacks under the lock.
void LocalStore::BeforeCall(calls::Any any, const Threads& threads) {
  using namespace calls;
  std::vector<RowId> needed;
  Access access = Access::kRead;
  const auto add = [&](Buffer<RowId> rows) {
    needed.insert(needed.end(), rows.begin(), rows.end());
  };
  const auto add_draw = [&](const DrawRequest& request, const Positives& own) {
    mutex_.AssertReaderHeld();
    add(rows_->Find(own.keys, threads));
    add(DrawNegatives(request, DistributionOf(request.sampler), own, needed,
                      NextRandom(request.inference, true), threads)
            .rows);
  };
  const auto list = [&](auto* call) {
    mutex_.AssertReaderHeld();
    using Call = std::decay_t<decltype(*call)>;
    if constexpr (kIsOneOf<Call, Lookup, Slots>)
      add(rows_->Find(call->keys, threads));
    if constexpr (kIsOneOf<Call, Lookup>) add(rows_->Find(call->refs, threads));
    if constexpr (kIsOneOf<Call, Pool, BagDots>)
      add(rows_->Find(call->bags.keys, threads));
    if constexpr (kIsOneOf<Call, Assign>)
      add(rows_->Find(call->assignment.keys, threads));
    if constexpr (kIsOneOf<Call, DrawSample>) {
      if (call->contents.values) add_draw(call->request, *call->positives);
    }
    if constexpr (kIsOneOf<Call, calls::PerExampleLoss>)
      add_draw(call->request, *call->batch.positives);
    if constexpr (kIsOneOf<Call, Apply>) {
      access = Access::kScan;  // The forward pass has counted as their use.
      for (const Gradient& own : call->gradients) {
        add(rows_->Find(own.keys.keys(), own.known, threads));
        add(rows_->Find(own.refs.span(), threads));
      }
    }
    return kIsOneOf<Call, Add, Assign, Apply>;
  };
  std::optional<SharedLock> lock(std::in_place, mutex_);
  mutex_.AssertReaderHeld();
  const std::shared_ptr<const Rows> rows = rows_;
  const bool writes_rows = std::visit(list, any);
  if (!needed.empty()) rows->storage().pager()->Fetch(needed, access, &lock);
  lock.reset();
  // While the disk takes nothing, memory must not fill with changed rows.
  if (writes_rows) options_.backing->file->Flush();
}

void LocalStore::AfterCall(bool has_written) try {
  std::optional<SharedLock> lock(std::in_place, mutex_);
  mutex_.AssertReaderHeld();
  const std::shared_ptr<const Rows> rows = rows_;
  lock.reset();
  options_.disk->Settle();
  if (has_written) rows->storage().pager()->Compact();
} catch (const std::exception&) {
  // A call that needs the disk will report what is wrong.
}

}  // namespace carls
