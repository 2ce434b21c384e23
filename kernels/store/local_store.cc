#include "kernels/store/local_store.h"

namespace carls {

LocalStore::LocalStore(TableOptions options, std::shared_ptr<Budget> budget)
    : options_(std::move(options)),
      progress_{options_.seed, 0, 0, 0, options_.optimizer.learning_rate},
      rows_(options_, progress_, std::move(budget),
            {&trees_, &index_, &popularity_, &lineage_}) {}

void LocalStore::Dispatch(calls::Any call, const Threads& threads) {
  std::visit([&](auto* chosen) { Do(*chosen, threads); }, call);
}

}  // namespace carls
