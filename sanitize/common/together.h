#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "kernels/remote/bundle.h"
#include "sanitize/common/user.h"

namespace carls::sanitize {

// Two clients of the workload's table each take a step and pool, in one bundle.
inline void TrainTogether(const Workload& workload, const std::string& address,
                          Dice& dice) {
  const Threads one_thread;
  std::deque<Client> tables;
  std::deque<User::Lists> lists;
  std::deque<std::vector<float>> sums;
  std::deque<calls::Pool> pools;
  std::vector<Bundle::Task> tasks;
  for (int client = 0; client < 2; ++client) {
    auto store = std::make_unique<RemoteStore>(workload.options, address, -1);
    RemoteStore* const remote = store.get();
    Client& table =
        tables.emplace_back(workload.options, std::move(store), true);
    User user(table, workload, dice.Fork(), one_thread);
    user.TrainFeatures();
    const KeyLists bags = lists.emplace_back(user.SomeLists(3)).lists();
    sums.emplace_back(bags.size() * workload.options.dim);
    pools.push_back({bags, {}, Unknown::kMean, absl::MakeSpan(sums.back())});
    tasks.push_back({&table, remote, &pools.back()});
  }
  Bundle::RunAll(tasks, one_thread);
}

}  // namespace carls::sanitize
