#pragma once

#include "kernels/store/calls.h"

namespace carls {

// The one interface between a table's users and its rows. Whatever belongs to
// one user, such as the waiting step, is in Client. Safe to call from many
// threads.
class Store {
 public:
  virtual ~Store() = default;

  // Runs one of calls.h, atomically. A call that fails changes nothing, but a
  // write that a server did not answer may yet take effect, once.
  //
  // A read sees the table as it was at one instant between its start and its
  // end, whatever is written meanwhile. Those that may take long do not hold
  // writers up: searches, exact losses, exports and saves.
  template <class Call>
  void Run(Call&& call, const Threads& threads) {
    Dispatch(&call, threads);
  }

  // The stamp of the latest Remove that this user's calls have come after. A
  // gradient with an earlier one has no effect on the keys removed since.
  virtual int64_t LastRemoval() const = 0;
  // Completes the steps that Apply got no answer to.
  virtual void Settle(const Threads&) {}

 private:
  virtual void Dispatch(calls::Any call, const Threads& threads) = 0;
};

// For gradients from a file, once `store` has the rows that they are for. Turns
// each Term::kOwnRow into the same multiple of the row's direction.
void ConvertOwnRows(absl::Span<Gradient> gradients, size_t dim, Store& store,
                    const Threads& threads);

}  // namespace carls
