#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/memory.h"
#include "kernels/client/waiting_step.h"
#include "kernels/format/file_header.h"
#include "kernels/format/records.h"
#include "kernels/format/saved_tables.h"
#include "kernels/format/table_reader.h"
#include "kernels/model/options.h"
#include "kernels/model/stats.h"
#include "kernels/store/calls.h"
#include "kernels/store/store.h"

namespace carls {

// What TakeOwn writes before the packed gradients, which it pads to 8 bytes.
struct TakenHeader {
  int64_t id;
  uint64_t size;
  // The earliest of those gradients'.
  int64_t last_removal;
};

// One user's side of a table: a store, and the gradients that wait to be
// applied to it. Every use of the store first applies the steps that are due.
// Safe to call from many threads.
class Client {
 public:
  // Without `auto_apply`, only ApplyWaiting applies the step.
  Client(TableOptions options, std::shared_ptr<Store> store, bool auto_apply)
      : options_(std::move(options)),
        store_(std::move(store)),
        auto_apply_(auto_apply) {}

  const TableOptions& options() const { return options_; }
  bool auto_apply() const { return auto_apply_; }
  WaitingStep& waiting() { return waiting_; }

  // For a forward pass, once it has read the store.
  Origin NextOrigin() { return {waiting_.NextPass(), store_->LastRemoval()}; }

  // The Steering::rate_factor of the latest step.
  std::atomic<float>& rate_factor() { return rate_factor_; }

  // Applies every step that is due.
  void Flush(const Threads& threads) {
    auto_apply_ ? ApplyWaiting(1, threads) : store_->Settle(threads);
  }
  // Then runs one of store/calls.h.
  template <class Call>
  void Run(Call&& call, const Threads& threads) {
    Flush(threads);
    store_->Run(call, threads);
  }

  // Runs a read that leaves the step waiting, as a backward pass must.
  template <class Call>
  void Peek(Call&& call, const Threads& threads) {
    store_->Run(call, threads);
  }
  // As Flush, but a remote store may keep the step for its next call.
  void HandOver(const Threads& threads) {
    if (auto_apply_) ApplyWaiting(1, threads, true);
  }

  // A step that the store refuses is discarded.
  void ApplyWaiting(float scale, const Threads& threads,
                    bool may_wait = false) {
    CheckFinite("scale", scale);
    absl::MutexLock lock(apply_mutex_);
    std::vector<Step> steps = waiting_.TakeSteps(scale);
    if (steps.empty() && !may_wait) store_->Settle(threads);
    absl::Status status;
    for (auto& [gradients, steering] : steps) {
      rate_factor_ = steering.rate_factor;
      if (steering.rate_factor == 0) continue;
      const auto is_joint = [](const Gradient& one) { return one.round != 0; };
      const size_t joint =
          absl::c_stable_partition(gradients, is_joint) - gradients.begin();
      const auto all = absl::MakeSpan(gradients);
      for (const auto& [part, group] :
           {std::pair(all.first(joint), group_),
            std::pair(all.subspan(joint), int64_t{0})}) {
        if (part.empty()) continue;
        calls::Apply apply = {
            part, steering.scale,
            std::exchange(wants_report_, false) ? &report_ : nullptr, group,
            may_wait};
        apply.rate_factor = steering.rate_factor;
        apply.decay = steering.decay;
        status.Update(StatusOf([&] { store_->Run(apply, threads); }));
      }
    }
    Raise(status);
  }

  // Of the waiting gradients summed by key, whether or not the key has a row.
  // With an `optimizer`, of those that it has gathered.
  double WaitingNorm(const Threads& threads,
                     std::optional<int64_t> optimizer = {});

  // Replicas in several processes make one step together in two moves. Each
  // takes out the gradients that it alone has, and then each is given what all
  // took, in one order. `id` tells the replicas apart, and is not 0.
  std::string TakeOwn(int64_t id) {
    const std::vector<Gradient> own = waiting_.TakeOwn();
    const std::string packed = PackGradients(own);
    TakenHeader header = {id, packed.size(), INT64_MAX};
    for (const Gradient& gradient : own)
      header.last_removal =
          std::min(header.last_removal, gradient.origin.last_removal);
    std::string taken = absl::StrCat(BytesOf(&header), packed);
    taken.resize(RoundUp(taken.size(), 8));
    return taken;
  }

  void QueueJoint(absl::string_view taken, const Threads& threads) {
    std::string packed;
    int64_t first_id = 0, last_removal = INT64_MAX;
    while (!taken.empty()) {
      TakenHeader header = {};
      std::memcpy(&header, taken.data(),
                  std::min(taken.size(), sizeof(header)));
      if (header.size > taken.size() ||
          sizeof(header) + RoundUp(header.size, 8) > taken.size())
        Refuse("These bytes are not what the replicas took.");
      if (first_id == 0) first_id = header.id;
      last_removal = std::min(last_removal, header.last_removal);
      packed.append(taken.substr(sizeof(header), header.size));
      taken.remove_prefix(sizeof(header) + RoundUp(header.size, 8));
    }
    std::vector<Gradient> gradients =
        UnpackGradients(packed, options_, threads);
    absl::MutexLock lock(apply_mutex_);
    // Like no single client's number, and the same for all replicas.
    group_ = ~first_id;
    ++rounds_;
    for (Gradient& gradient : gradients) {
      gradient.round = rounds_;
      gradient.origin.last_removal = last_removal;
    }
    waiting_.Wait(std::move(gradients));
  }

  // Returns the report of the first step since the last call, which is empty
  // unless that call asked for one.
  StepReport TakeReport(bool want_next, const Threads& threads) {
    Flush(threads);
    absl::MutexLock lock(apply_mutex_);
    wants_report_ = want_next;
    return std::exchange(report_, {});
  }

  // As the store's, with the gradients that wait without `auto_apply`. They
  // come back with the optimizer's state, and replace those that wait now.
  void Save(calls::Save call, const Threads& threads) {
    Flush(threads);
    if (auto_apply_) return store_->Run(call, threads);
    // No step may come between these gradients and the save's instant, which
    // has passed once there are bytes.
    std::unique_lock lock(apply_mutex_);
    const auto sink = [&, given = call.sink](absl::string_view bytes) {
      if (lock) lock.unlock();
      return given(bytes);
    };
    ClientState client = {false, {}};
    waiting_.Read(std::nullopt, [&](absl::Span<const Gradient> gradients) {
      if (!call.succession.optimizer_state) return;
      client.waiting = PackGradients(gradients);
      for (const Gradient& gradient : gradients)
        client.last_removals.push_back(gradient.origin.last_removal);
    });
    store_->Run(
        calls::Save{std::move(client), sink, call.succession, call.at_instant},
        threads);
  }

  void Save(ByteSink sink, const Threads& threads) {
    Save(calls::Save{{}, sink}, threads);
  }
  void Restore(const calls::Restore& call, const Threads& threads) {
    const auto& [source, optimizer_state, links, when_read, at_instant] = call;
    Flush(threads);
    const auto last = links.empty()
                          ? nullptr
                          : SliceOf(source, source.size() - links.back().size,
                                    links.back().size, links.back().name);
    std::vector<Gradient> saved =
        ReadWaiting(last ? *last : source, optimizer_state, threads);
    // With auto_apply, readers take this lock, and there is nothing to replace.
    absl::MutexLockMaybe lock(auto_apply_ ? nullptr : &apply_mutex_);
    store_->Run(calls::Restore(call), threads);
    ConvertOwnRows(absl::MakeSpan(saved), options_.dim, *store_, threads);
    // Any read brings a remote store's LastRemoval up to date.
    if (!saved.empty())
      StatusOf([&] { store_->Run(calls::Describe(), threads); }).IgnoreError();
    for (Gradient& gradient : saved)
      gradient.origin.last_removal = store_->LastRemoval();
    if (!auto_apply_ || !saved.empty())
      waiting_.ReplaceWaiting(std::move(saved));
    rate_factor_ = 1;
  }

  void Restore(const ByteSource& source, bool optimizer_state,
               const Threads& threads) {
    Restore({source, optimizer_state}, threads);
  }

  // Fails as Restore would, but changes nothing.
  void CheckRestore(const ByteSource& source, bool optimizer_state,
                    const Threads& threads) const {
    ReadWaiting(source, optimizer_state, threads);
    if (ReadTable(source, options_, optimizer_state, threads).base)
      FailNotAtBase(source);
  }

 private:
  std::vector<Gradient> ReadWaiting(const ByteSource& source,
                                    bool optimizer_state,
                                    const Threads& threads) const {
    const SavedTables tables = SavedTables::Open(source, options_.shard);
    CheckFit(source, tables.header, options_, optimizer_state);
    std::vector<Gradient> saved;
    try {
      saved =
          UnpackGradients(optimizer_state ? tables.header.client.waiting : "",
                          options_, threads);
    } catch (const Failure& failure) {
      source.Reject("its waiting gradients cannot be applied (",
                    failure.message(), ")");
    }
    for (Gradient& gradient : saved)
      gradient.Keep([&](uint64_t fingerprint) {
        return options_.shard.Holds(fingerprint);
      });
    return saved;
  }

  const TableOptions options_;
  const std::shared_ptr<Store> store_;
  const bool auto_apply_;
  WaitingStep waiting_;
  std::atomic<float> rate_factor_ = 1;

  // Held while a step is applied, so that nobody reads past it.
  absl::Mutex apply_mutex_;
  int64_t group_ ABSL_GUARDED_BY(apply_mutex_) = 0;
  int64_t rounds_ ABSL_GUARDED_BY(apply_mutex_) = 0;
  bool wants_report_ ABSL_GUARDED_BY(apply_mutex_) = false;
  StepReport report_ ABSL_GUARDED_BY(apply_mutex_);
};

}  // namespace carls
