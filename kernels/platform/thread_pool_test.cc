#include "kernels/platform/thread_pool.h"

#include <sched.h>
#include <limits>

#include "absl/synchronization/barrier.h"
#include "gtest/gtest.h"
#include "kernels/platform/guarded.h"

namespace carls {
namespace {

bool FlushesDenormals() {
  volatile float least = std::numeric_limits<float>::min(), two = 2;
  volatile float half = least / two;
  return half * two == 0;
}

TEST(ScopedFlushDenormals, LastsForItsScope) {
  {
    const ScopedFlushDenormals outer;
    {
      const ScopedFlushDenormals inner;
    }
    EXPECT_TRUE(FlushesDenormals());
  }
  EXPECT_FALSE(FlushesDenormals());
}

TEST(ThreadPool, RunsAsManyPiecesAtOnceAsItHasThreadsInTheCallersMode) {
  const ThreadPool pool(3);
  for (const bool flush : {false, true}) {
    std::optional<ScopedFlushDenormals> mode;
    if (flush) mode.emplace();
    absl::Barrier all_three(3);
    pool.threads().For(3, 1, [&](size_t, size_t) {
      all_three.Block();
      EXPECT_EQ(FlushesDenormals(), flush);
    });
  }
}

TEST(UsableCores, AreThoseOfTheAffinity) {
  std::thread([] {
    cpu_set_t one = {};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
    EXPECT_EQ(UsableCores(), 1);
  }).join();
}

}  // namespace
}  // namespace carls
