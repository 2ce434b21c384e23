#include "kernels/base/threads.h"

#include <thread>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace carls {

namespace {

// Each task gets a thread of its own.
class ThreadsTest : public testing::Test {
 protected:
  ~ThreadsTest() override {
    for (std::thread& thread : started_) thread.join();
  }

  std::vector<std::thread> started_;
  const Threads threads_{3, [this](auto task) { started_.emplace_back(task); }};
};

TEST_F(ThreadsTest, ALoopVisitsEachItemOnce) {
  std::vector<int> visits(1001);
  threads_.For(visits.size(), 10, [&](size_t begin, size_t end) {
    while (begin < end) ++visits[begin++];
  });
  EXPECT_THAT(visits, testing::Each(1));
}

TEST_F(ThreadsTest, AnExceptionReachesTheCaller) {
  const auto fail = [](size_t begin, size_t) {
    if (begin == 77) throw std::bad_alloc();
  };
  EXPECT_THROW(threads_.For(100, 1, fail), std::bad_alloc);
}

}  // namespace

}  // namespace carls
