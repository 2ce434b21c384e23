// What must hold of a table that has taken in damaged input.
#pragma once

#include "kernels/base/threads.h"
#include "kernels/client/client.h"
#include "sanitize/common/saved.h"
#include "sanitize/common/tables.h"
#include "sanitize/common/user.h"

namespace carls::sanitize {

// Its values may be extreme, so it may refuse a step.
inline void UseBriefly(Client& table, const Workload& workload, size_t actions,
                       Dice& dice) {
  const Threads one_thread;
  User user(table, workload, dice.Fork(), one_thread,
            dice.Below(User::kSamplers));
  std::vector<User::Action> plan = user.Plan();
  plan.resize(std::min(actions, plan.size()));
  for (User::Action action : plan)
    ExpectOkOrRefusal(STATUS_OF((user.*action)()));
}

// No input may leave a table in a state that a save would lose.
inline void ExpectSaveLoads(Client& table) {
  ExpectOkOrRefusal(STATUS_OF(table.Flush({})));
  const StringSource saved(SaveToString(table, {}));
  ExpectOk(
      STATUS_OF(LocalTable(table.options(), false).Restore(saved, true, {})),
      "a table loads what it has saved");
}

}  // namespace carls::sanitize
