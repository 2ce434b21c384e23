#include "sanitize/common/scenarios.h"

#include <thread>
#include <vector>

#include "kernels/base/threads.h"
#include "kernels/client/client.h"
#include "kernels/client/joint_save.h"
#include "kernels/model/options.h"
#include "kernels/platform/guarded.h"
#include "kernels/platform/thread_pool.h"
#include "kernels/remote/connection.h"
#include "kernels/server/server.h"
#include "sanitize/common/saved.h"
#include "sanitize/common/tables.h"
#include "sanitize/common/together.h"
#include "sanitize/common/user.h"

namespace carls::sanitize {
namespace {

// Between them, they draw with each sampler.
constexpr size_t kUsers = User::kSamplers / User::kDraws;

Size SizeOf(const Round& round) {
  // Four is prime to the number of optimizers.
  const uint64_t turn = round.number % 4;
  return turn == 1 ? Size::kLong : turn == 3 ? Size::kWide : Size::kSmall;
}

// Gives each of `tables` a thread that goes through a plan, and calls
// `meanwhile`.
void Crowd(Round& round, const Workload& workload,
           const std::vector<Client*>& tables,
           absl::FunctionRef<void()> meanwhile) {
  ThreadPool pool(3);
  const Threads threads = pool.threads();
  User(*tables[0], workload, round.dice.Fork(), threads).Fill();
  std::vector<std::thread> running;
  for (Client* table : tables) {
    User user(*table, workload, round.dice.Fork(), threads,
              running.size() * User::kDraws + round.number);
    const std::vector<User::Action> plan = user.Plan();
    round.tally["actions"] += plan.size();
    running.emplace_back([user, plan]() mutable {
      for (User::Action action : plan)
        ExpectOk(Guarded([&] { (user.*action)(); }));
    });
  }
  meanwhile();
  for (std::thread& thread : running) thread.join();
}

}  // namespace

void ShareTable(Round& round) {
  const Workload workload = ChooseWorkload(round, SizeOf(round));
  Client table = LocalTable(workload.options, !round.dice.OneIn(3));
  Client other = LocalTable(workload.options, true);
  Crowd(round, workload, std::vector(kUsers, &table), [&] {
    const auto discard = [](absl::string_view) {};
    SaveJointly({&table, &other},
                [&](size_t, SaveOne save) { save({1}, discard); }, {});
  });
}

void ShareIndex(Round& round) {
  const Workload workload = ChooseWorkload(round, Size::kIndexed);
  Client table = LocalTable(workload.options, true);
  ThreadPool pool(3);
  const Threads threads = pool.threads();
  User(table, workload, round.dice.Fork(), threads).Fill();
  std::vector<std::thread> running;
  for (User::Action other : {&User::Assign, &User::Remove, &User::Search}) {
    running.emplace_back([other, user = User(table, workload, round.dice.Fork(),
                                             threads)]() mutable {
      for (int turn = 0; turn < 3; ++turn) {
        user.SearchRoughly();
        (user.*other)();
      }
    });
  }
  for (std::thread& thread : running) thread.join();
  calls::Describe described;
  table.Run(described, threads);
  round.tally["tables that left rows out"] += described.stats.search_recall < 1;
}

void ShareServer(Round& round) {
  const Workload workload = ChooseWorkload(round, SizeOf(round));
  ServerOptions options = LoopbackServer();
  options.data_dir = round.scratch;
  options.save_every_seconds = 0.1;
  options.max_memory = 1 << 30;
  std::unique_ptr<Server> server = Server::Start(options);
  options.port = server->port();
  const auto restart = [&] {
    server->Stop();
    server = Server::Start(options);
  };

  const std::string address = server->address();
  Client shared = RemoteTable(workload.options, true, address);
  Client manual = RemoteTable(workload.options, false, address);
  Crowd(round, workload, {&shared, &shared, &manual}, [&] {
    // A second table comes and is listed while the first is in use.
    TableOptions other = workload.options;
    other.name = "another table/..";
    other.min_count = 1;
    RemoteTable(other, true, address);
    Expect(Connection::Create(address, {})->List({}).size() == 2,
           "the server lists both tables");
    TrainTogether(workload, address, round.dice);
    absl::SleepFor(absl::Milliseconds(round.dice.Below(200)));
    restart();
  });

  // A write marks the table as changed, which a draw does not.
  User(shared, workload, round.dice.Fork(), {}).SetLearningRate();
  const std::string before = SaveToString(shared, {});
  restart();
  Expect(SaveToString(shared, {}) == before, "a restart keeps the table");
}

}  // namespace carls::sanitize
