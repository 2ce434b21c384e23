#include "kernels/base/background_job.h"

#include <thread>

#include "absl/synchronization/notification.h"
#include "gtest/gtest.h"

namespace carls {
namespace {

// Its tasks run when the test says so.
class BackgroundJobTest : public testing::Test {
 protected:
  std::vector<std::function<void()>> tasks_;
  const Threads pool_{2, [this](auto task) { tasks_.push_back(task); }};
};

TEST_F(BackgroundJobTest, ItTakesOnePieceAtATimeAndOutlivesAFailure) {
  BackgroundJob job;
  int done = 0;
  job.Start(pool_, [](const Threads&) { throw std::bad_alloc(); });
  job.Start(pool_, [&](const Threads&) { done += 1; });
  ASSERT_EQ(tasks_.size(), 1u);
  EXPECT_TRUE(job.IsBusy());
  tasks_[0]();
  job.Start(pool_, [&](const Threads&) { done += 2; });
  tasks_.at(1)();
  EXPECT_EQ(done, 2);
  EXPECT_FALSE(job.IsBusy());
}

TEST_F(BackgroundJobTest, WorkThatHasNotBegunAtItsEndNeverDoes) {
  bool ran = false;
  BackgroundJob().Start(pool_, [&](const Threads&) { ran = true; });
  tasks_.at(0)();
  EXPECT_FALSE(ran);
}

TEST_F(BackgroundJobTest, ItsEndCancelsTheWorkAndWaitsForIt) {
  auto job = std::make_unique<BackgroundJob>();
  absl::Notification begun;
  bool ended = false;
  job->Start(pool_, [&](const Threads& threads) {
    begun.Notify();
    while (!threads.IsCancelled()) std::this_thread::yield();
    ended = true;
  });
  std::thread worker(tasks_.at(0));
  begun.WaitForNotification();
  job.reset();
  EXPECT_TRUE(ended);
  worker.join();
}

}  // namespace
}  // namespace carls
