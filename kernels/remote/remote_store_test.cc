#include "kernels/remote/remote_store.h"

#include "tests/cpp/server_fixture.h"

namespace carls::test {
namespace {

class RemoteStoreTest : public ServerFixture {
 protected:
  RemoteStoreTest() { Start(); }

  // The next call is run, and then `meanwhile`, but its reply is lost.
  void LoseNextReply(std::function<void()> meanwhile = [] {}) {
    network_.route = [this, meanwhile, is_first = true](
                         absl::string_view method,
                         const Messages& requests) mutable {
      const Answer answer = network_.Deliver(method, requests);
      if (!std::exchange(is_first, false)) return answer;
      meanwhile();
      return Answer{absl::UnavailableError("lost")};
    };
  }
};

TEST_F(RemoteStoreTest,
       AStepWhoseReplyIsLostIsAppliedOnceWhateverComesBetween) {
  const std::function<void()> events[] = {[] {}, [&] { Stop(), Start(); },
                                          [&] { Kill(), Start(); },
                                          [&] {
                                            clock_.Advance(absl::Seconds(60));
                                            Kill(), Start();
                                          }};
  RemoteCounter table;
  int steps = 0;
  for (const auto& event : events) {
    LoseNextReply(event);
    Must(table.AddOne());
    EXPECT_EQ(table.Value(), ++steps);
    EXPECT_EQ(table.Describe().step, steps);
  }
}

TEST_F(RemoteStoreTest, ARepeatedWriteDoesNotUndoALaterOne) {
  RemoteCounter table, other;
  const std::string empty = table.Saved();
  const std::function<absl::Status()> writes[] = {
      [&] { return table.Assign({"a"}, 1); },
      [&] { return table.Remove({"a"}); },
      [&] { return table.Restore(empty); }};
  for (const auto& write : writes) {
    LoseNextReply([&] { Must(other.Assign({"a"}, 2)); });
    Must(write());
    EXPECT_EQ(table.Value(), 2);
  }
}

TEST_F(RemoteStoreTest, ARepeatGetsTheFirstAnswer) {
  RemoteCounter table;
  Must(table.Add({"a", "b"}));
  calls::Prune prune;
  prune.min_count = 5;
  LoseNextReply();
  table.store().Run(prune, {});
  EXPECT_EQ(prune.removed, 2);
}

TEST_F(RemoteStoreTest, AStepWithoutAnAnswerIsSentAgainBeforeAnyLaterWrite) {
  for (const bool arrives : {false, true}) {
    RemoteCounter table(arrives ? "arrives" : "lost");
    table.store().SetTimeout(100);
    network_.route = [&](absl::string_view method, const Messages& requests) {
      if (arrives) network_.Deliver(method, requests);
      return Answer{absl::DeadlineExceededError("")};
    };
    for (const absl::Status& status :
         {table.AddOne(), table.AddOne(), STATUS_OF(table.store().Settle({})),
          table.Remove({"a"})})
      EXPECT_THAT(status, FailsWith(Code::kDeadlineExceeded, "Apply"));
    network_.route = nullptr;
    Must(table.Assign({"b"}, 1));
    EXPECT_EQ(table.Describe().step, 2);
    EXPECT_EQ(table.Value(), 2);
  }
}

TEST_F(RemoteStoreTest, AGroupsStepIsTakenFromTheFirstReplicaThatSendsIt) {
  RemoteCounter replicas[2];
  for (const int64_t round : {1, 2}) {
    for (RemoteCounter& replica : replicas) {
      Gradient gradient = replica.One({"a"});
      gradient.round = round;
      calls::Apply step = {{&gradient, 1}};
      step.group = 7;
      replica.store().Run(step, {});
      EXPECT_EQ(replica.Value(), round);
    }
  }
}

TEST_F(RemoteStoreTest, EightClientsAddToOneRowAndNothingIsLost) {
  std::vector<std::thread> clients;
  for (int i = 0; i < 8; ++i) {
    clients.emplace_back([] {
      RemoteCounter table;
      for (int step = 0; step < 200; ++step)
        EXPECT_EQ(table.AddOne(), absl::OkStatus());
    });
  }
  for (std::thread& client : clients) client.join();
  StartFrom(disk_.Image());
  EXPECT_EQ(RemoteCounter().Value(), 1600);
  EXPECT_EQ(RemoteCounter().Describe().step, 1600);
  const Key key = "a";
  int64_t count = 0;
  RemoteCounter().store().Run(calls::Counts{{&key, 1}, {&count, 1}}, {});
  EXPECT_EQ(count, 1600);
}

}  // namespace
}  // namespace carls::test
