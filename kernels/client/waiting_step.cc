#include "kernels/client/waiting_step.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "kernels/base/memory.h"
#include "kernels/client/client.h"
#include "kernels/platform/clock.h"
#include "kernels/simd/vectors.h"
#include "kernels/store/calls.h"
#include "kernels/writes/update.h"

namespace carls {
namespace {

// Moves the chosen gradients to the end of `to`.
template <class Predicate>
void MoveIf(std::vector<Gradient>& from, std::vector<Gradient>& to,
            Predicate is_chosen) {
  const auto first = absl::c_stable_partition(
      from, [&](const Gradient& gradient) { return !is_chosen(gradient); });
  std::move(first, from.end(), std::back_inserter(to));
  from.erase(first, from.end());
}

void SortByPass(std::vector<Gradient>& gradients) {
  absl::c_stable_sort(gradients, [](const Gradient& a, const Gradient& b) {
    return a.origin.pass_number < b.origin.pass_number;
  });
}

double NormOfSum(absl::Span<const Gradient> gradients,
                 const TableOptions& options, Store& store,
                 const Threads& threads) {
  const size_t dim = options.width();
  // Numbers for fingerprints stand in for rows.
  absl::flat_hash_map<uint64_t, RowId> numbers;
  const auto number = [&](uint64_t fingerprint) {
    return numbers.try_emplace(fingerprint, numbers.size()).first->second;
  };
  // The terms that need their own row get a copy of it.
  absl::flat_hash_map<RowId, int32_t> copy_of;
  std::vector<RowRef> copied;
  std::vector<Term> own_terms;
  std::vector<RowId> own_rows;

  std::vector<PlacedTerms> terms;
  for (const Gradient& gradient : gradients) {
    const Keys keys = gradient.keys.keys();
    Buffer<RowId> keyed(keys.size()), others(gradient.refs.size());
    for (size_t i = 0; i < keyed.size(); ++i)
      keyed[i] = number(Fingerprint(keys[i]));
    for (size_t i = 0; i < others.size(); ++i) {
      const RowRef ref = gradient.refs[i];
      others[i] = ref.row == kNoRow ? kNoRow : number(ref.fingerprint);
      if (others[i] == kNoRow || gradient.ref_terms[i].vector >= 0) continue;
      const auto [copy, fresh] = copy_of.try_emplace(others[i], copied.size());
      if (fresh) copied.push_back(ref);
      own_terms.push_back({copy->second, gradient.ref_terms[i].coefficient});
      own_rows.push_back(std::exchange(others[i], kNoRow));
    }
    terms.push_back(
        {gradient.vectors.data(), gradient.key_terms, std::move(keyed)});
    terms.push_back(
        {gradient.vectors.data(), gradient.ref_terms, std::move(others)});
  }
  CheckMemory(4.0 * copied.size() * dim, "This norm");
  const Buffer<float> copies(copied.size() * dim);
  if (!copied.empty()) {
    store.Run(calls::Lookup{{}, Unknown::kMean, copies.span(), copied, true},
              threads);
    for (Term& term : own_terms) {
      float* row = &copies[term.vector * dim];
      if (options.bias) row[options.dim] = 0;  // It is no part of a direction.
      const double norm = std::sqrt(simd::WideDot(row, row, dim));
      if (norm > 0) term.coefficient /= norm;
    }
    terms.push_back(
        {copies.data(), own_terms, Buffer<RowId>::CopyOf(own_rows)});
  }
  return Update(nullptr, dim, numbers.size(), terms, threads).Norm();
}

}  // namespace

void WaitingStep::Stage(Ticket ticket, Gradient gradient,
                        const Threads& threads) {
  gradient.Measure(threads);
  gradient.sender.thread = ticket.thread();
  absl::MutexLock lock(mutex_);
  Staged& staged = staged_[ticket.id()];
  staged.gradients.push_back(std::move(gradient));
  staged.latest = TheClock().Now();

  // A graph that fails in its backward pass never comes to the end of it.
  constexpr size_t kAlwaysKept = 64;
  if (staged_.size() <= kAlwaysKept) return;
  const auto limit = TheClock().Now() - absl::Minutes(5);
  for (auto at = staged_.begin(); at != staged_.end();)
    at = at->second.latest < limit ? staged_.erase(at) : std::next(at);
}

std::vector<Gradient> WaitingStep::Unstage(Ticket ticket) {
  absl::MutexLock lock(mutex_);
  auto node = staged_.extract(ticket.id());
  return node ? std::move(node.mapped().gradients) : std::vector<Gradient>();
}

void WaitingStep::MakeReady(Step step) {
  absl::MutexLock lock(mutex_);
  ready_.push_back(std::move(step));
}

void WaitingStep::Wait(std::vector<Gradient> gradients, bool held) {
  absl::MutexLock lock(mutex_);
  absl::c_move(gradients, std::back_inserter(held ? held_ : waiting_));
}

void WaitingStep::Release(Sender sender, bool keep) {
  std::vector<Gradient> discarded;
  absl::MutexLock lock(mutex_);
  MoveIf(held_, keep ? waiting_ : discarded, [&](const Gradient& gradient) {
    return gradient.sender.owner == sender.owner &&
           gradient.sender.thread == sender.thread;
  });
}

void WaitingStep::DiscardOf(int64_t thread) {
  std::vector<Gradient> discarded;
  absl::MutexLock lock(mutex_);
  MoveIf(waiting_, discarded, [&](const Gradient& gradient) {
    const int64_t own = gradient.sender.thread;
    return own == thread || own == 0 || thread == 0;
  });
}

std::vector<Gradient> WaitingStep::TakeOf(Owners owners) {
  std::vector<Gradient> taken;
  for (auto* from : {&waiting_, &held_}) {
    MoveIf(*from, taken, [&](const Gradient& gradient) {
      // What replicas have passed to each other no longer names its owner.
      return gradient.round != 0 ||
             absl::c_linear_search(owners, gradient.sender.owner);
    });
  }
  return taken;
}

void WaitingStep::Gather(int64_t optimizer, Owners owners, float scale,
                         const Threads& threads) {
  absl::MutexLock lock(mutex_);
  for (Gradient& gradient : TakeOf(owners)) {
    gradient.Scale(scale, threads);
    gathered_[optimizer].push_back(std::move(gradient));
  }
}

void WaitingStep::ReleaseGathered(int64_t optimizer, Steering steering) {
  absl::MutexLock lock(mutex_);
  if (auto node = gathered_.extract(optimizer))
    ready_.push_back({std::move(node.mapped()), steering});
}

void WaitingStep::DiscardUngathered(Owners owners) {
  absl::MutexLock lock(mutex_);
  TakeOf(owners);
}

std::vector<Step> WaitingStep::TakeSteps(float scale_of_waiting) {
  absl::MutexLock lock(mutex_);
  std::vector<Step> steps = std::exchange(ready_, {});
  if (!waiting_.empty())
    steps.push_back({std::exchange(waiting_, {}), {scale_of_waiting}});
  for (Step& step : steps) SortByPass(step.gradients);
  return steps;
}

void WaitingStep::Read(std::optional<int64_t> optimizer, Reader read) {
  absl::MutexLock lock(mutex_);
  if (optimizer && gathered_.count(*optimizer) == 0) return read({});
  auto& gradients = optimizer ? gathered_[*optimizer] : waiting_;
  SortByPass(gradients);
  read(gradients);
}

void WaitingStep::ReplaceWaiting(std::vector<Gradient> others) {
  absl::MutexLock lock(mutex_);
  waiting_ = std::move(others);
}

std::vector<Gradient> WaitingStep::TakeOwn() {
  absl::MutexLock lock(mutex_);
  std::vector<Gradient> own;
  for (auto* from : {&waiting_, &held_})
    MoveIf(*from, own,
           [](const Gradient& gradient) { return gradient.round == 0; });
  SortByPass(own);
  return own;
}

double Client::WaitingNorm(const Threads& threads,
                           std::optional<int64_t> optimizer) {
  double norm = 0;
  waiting_.Read(optimizer, [&](absl::Span<const Gradient> gradients) {
    norm = NormOfSum(gradients, options_, *store_, threads);
  });
  return norm;
}

}  // namespace carls
