#include "kernels/remote/connection.h"

#include "tests/cpp/server_fixture.h"

namespace carls::test {
namespace {

class ConnectionTest : public ServerFixture {
 protected:
  ConnectionTest() {
    options_.data_dir = "";
    Start();
    table_.emplace();
  }

  // The next attempts get these answers, and all later ones the last.
  void AnswerWith(std::vector<Answer> answers) {
    network_.route = [this, answers](absl::string_view, const Messages&) {
      attempts_.push_back(Elapsed());
      return answers[std::min(attempts_.size(), answers.size()) - 1];
    };
  }
  absl::Duration Elapsed() { return clock_.Now() - absl::UnixEpoch(); }

  const Answer away_ = {absl::UnavailableError("refused")};
  const Answer stalled_ = {absl::DeadlineExceededError("")};
  std::optional<RemoteCounter> table_;
  std::vector<absl::Duration> attempts_;
};

TEST_F(ConnectionTest, AServerThatIsAwayIsTriedFor30SecondsWithPausesThatGrow) {
  AnswerWith({away_});
  EXPECT_THAT(table_->TryRead(), FailsWith(Code::kUnavailable,
                                           "127.0.0.1:1.* in 30.0 s.*refused"));
  EXPECT_EQ(Elapsed(), absl::Seconds(30));
  absl::Duration pause = absl::Milliseconds(20);
  for (size_t i = 1; i < attempts_.size(); ++i) {
    EXPECT_NEAR(absl::FDivDuration(attempts_[i] - attempts_[i - 1], pause), 1,
                0.5);
    pause = std::min(2 * pause, absl::Seconds(1));
  }
  EXPECT_TRUE(table_->store().is_away());
  network_.route = nullptr;
  EXPECT_EQ(table_->Value(), 0);
  EXPECT_FALSE(table_->store().is_away());
}

TEST_F(ConnectionTest, TheSilenceBeforeAFailureCountsAsTimeAway) {
  AnswerWith({{away_.status, {}, Outage::kSilence}, away_});
  EXPECT_THAT(table_->TryRead(), FailsWith(Code::kUnavailable, "30.0 s"));
  EXPECT_EQ(Elapsed(), absl::Seconds(30));
}

TEST_F(ConnectionTest, AShorterTimeoutEndsTheRetries) {
  table_->store().SetTimeout(2000);
  AnswerWith({away_});
  EXPECT_THAT(table_->TryRead(), FailsWith(Code::kUnavailable, " 2.0 s"));
  EXPECT_EQ(Elapsed(), absl::Seconds(2));
}

TEST_F(ConnectionTest, AStalledServerGivesADeadlineError) {
  table_->store().SetTimeout(3000);
  AnswerWith({stalled_});
  EXPECT_THAT(table_->TryRead(),
              FailsWith(Code::kDeadlineExceeded,
                        "127.0.0.1:1 did not answer Lookup.*3000"));
  EXPECT_EQ(Elapsed(), absl::Seconds(3));
}

TEST_F(ConnectionTest, ADeadlineWithinAnOutageIsReportedAsTheOutage) {
  table_->store().SetTimeout(3000);
  AnswerWith({away_, stalled_});
  EXPECT_THAT(table_->TryRead(), FailsWith(Code::kUnavailable, "refused"));
}

TEST_F(ConnectionTest, WhatWouldFailAgainIsNotRetried) {
  for (const Answer& answer : {Answer{away_.status, {}, Outage::kLasting},
                               Answer{absl::UnauthenticatedError("token")}}) {
    AnswerWith({answer});
    EXPECT_THAT(table_->TryRead(),
                FailsWith(answer.status.code(), "127.0.0.1:1"));
  }
  EXPECT_THAT(attempts_, testing::SizeIs(2));
}

TEST_F(ConnectionTest, AStreamThatBreaksMidwayIsNotRetried) {
  AnswerWith({{away_.status, {std::string(Serialize(pb::TableInfo{"t"}))}}});
  EXPECT_THAT(STATUS_OF(Connect()->List({})),
              FailsWith(Code::kUnavailable, "refused"));
  EXPECT_THAT(attempts_, testing::SizeIs(1));
}

TEST_F(ConnectionTest, ACancellationEndsTheRetries) {
  Cancellation cancellation;
  network_.route = [&](absl::string_view, const Messages&) {
    if (Elapsed() > absl::Seconds(1)) cancellation.Cancel();
    return away_;
  };
  EXPECT_THAT(STATUS_OF(Connect()->List({}, &cancellation)),
              FailsWith(Code::kCancelled, "127.0.0.1:1"));
  EXPECT_LT(Elapsed(), absl::Seconds(3));
}

TEST_F(ConnectionTest, AServerOfAnotherProtocolIsRefusedBeforeAnythingIsMade) {
  const auto greeting = [](int64_t protocol) {
    return Answer{{}, {std::string(Serialize(pb::Greeting{protocol}))}};
  };
  for (const auto& [answer, protocol, behind] :
       {std::tuple(Answer{absl::UnimplementedError("")}, int64_t{1}, "server"),
        std::tuple(greeting(kProtocol - 1), kProtocol - 1, "server"),
        std::tuple(greeting(kProtocol + 1), kProtocol + 1, "client")}) {
    AnswerWith({answer});
    EXPECT_THAT(
        TryOpen("new"),
        FailsWith(Code::kUnimplemented,
                  absl::StrCat("127.0.0.1:1.*server has protocol ", protocol,
                               ".*client has protocol ", kProtocol,
                               ".*Upgrade .* on the ", behind)));
  }
  EXPECT_THAT(attempts_, testing::SizeIs(3));
}

}  // namespace
}  // namespace carls::test
