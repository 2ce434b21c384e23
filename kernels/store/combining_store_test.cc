#include "kernels/store/combining_store.h"

#include <cmath>
#include <thread>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "gtest/gtest.h"

namespace carls {
namespace {

struct Asked {
  absl::Status Ask(Store& store, const std::function<void()>& on_key = [] {}) {
    keys.assign(request.k * request.query_count(), "?");
    scores.assign(keys.size(), -1);
    const auto take = [&](size_t place, Key key) {
      on_key();
      keys[place] = key;
    };
    return StatusOf([&] {
      store.Run(calls::Search{request, take, absl::MakeSpan(scores)}, {});
    });
  }

  SearchRequest request;
  std::vector<std::string> keys = {};
  std::vector<float> scores = {};
};

TEST(CombiningStoreTest, SearchesThatShareAScanGetTheirOwnAnswers) {
  TableOptions options;
  options.dim = 2;
  LocalStore store(options);
  CombiningStore combining(store, 2, 0);
  const std::vector<Key> keys = {"a", "b", "c", "d"}, red = {"red"};
  const std::vector<int64_t> none = {0, 0}, one = {0, 1}, second = {0, 0, 1};
  const std::vector<float> queries = {1, 0, 0, 1}, bad = {NAN, 0};
  const auto query = absl::MakeSpan(queries).first(2);
  const Keys a = Keys(keys).first(1);
  store.Run(calls::Assign{{keys, {4, 1, 3, 2, 2, 4, 1, 3}}}, {});
  store.Run(calls::Tag{Keys(keys).subspan(keys.size() - 2), {red, one}}, {});

  std::vector<Asked> all(8, {{query, 2, false, {{{{}, none}}}}});
  all[0].request = {queries, 5, false, {{{a, second}}}};
  all[1].request.filters.deny = {a, one};
  all[2].request.filters.with_tags = {red, one};
  all[3].request.filters.without_tags = {red, one};
  all[4].request.cosine = true;
  all[5].request.own = all[6].request.own = a;
  all[6].request.reads_own = true;
  all[7].request.filters.with_any_tag = {{}, none};
  // They share a scan only if they arrive while another holds it.
  while (combining.combined() < 4) {
    absl::Notification scanning, go;
    std::vector<std::thread> threads;
    Asked first = {{query, 1, false, {{{{}, none}}}}};
    threads.emplace_back([&] {
      EXPECT_TRUE(first
                      .Ask(combining,
                           [&] {
                             scanning.Notify();
                             go.WaitForNotification();
                           })
                      .ok());
    });
    scanning.WaitForNotification();
    for (Asked& asked : all)
      threads.emplace_back([&] { EXPECT_TRUE(asked.Ask(combining).ok()); });
    EXPECT_FALSE((Asked{{bad, 1, false, {{{{}, none}}}}}.Ask(combining).ok()));
    absl::SleepFor(absl::Milliseconds(20));
    go.Notify();
    for (std::thread& thread : threads) thread.join();
    for (const Asked& asked : all) {
      Asked alone = {asked.request};
      ASSERT_TRUE(alone.Ask(store).ok());
      ASSERT_EQ(asked.keys, alone.keys);
      ASSERT_EQ(asked.scores, alone.scores);
    }
  }
}

}  // namespace
}  // namespace carls
