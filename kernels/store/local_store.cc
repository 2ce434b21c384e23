#include "kernels/store/local_store.h"

namespace carls {

LocalStore::LocalStore(TableOptions options, std::shared_ptr<Budget> budget)
    : options_(Backed(std::move(options))),
      progress_{options_.seed, 0, 0, 0, options_.optimizer.learning_rate},
      rows_(options_, progress_,
            options_.disk ? options_.disk->budget() : std::move(budget),
            {&trees_, &index_, &popularity_, &lineage_}) {}

void LocalStore::Dispatch(calls::Any call, const Threads& threads) {
  if (options_.disk) BeforeCall(call, threads);
  std::visit([&](auto* chosen) { Do(*chosen, threads); }, call);
  if (options_.disk)
    AfterCall(call.index() >= std::variant_size_v<calls::Read>);
}

}  // namespace carls
