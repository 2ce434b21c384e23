#include <map>

#include "tests/cpp/numbered_table.h"

namespace carls::test {
namespace {

// A table of small integers, whose scores are exact and often tie, with tags
// and counts.
class Shop {
 public:
  static constexpr size_t kDim = 6;

  explicit Shop(size_t size) : size_(size), rows_(SmallIntegers(size)) {
    for (size_t id = 0; id < size; ++id)
      counts_.push_back(std::fmod(std::pow(random_.Uniform(), -2), 50));
    for (int64_t id : Shuffled(Range(0, size), 0)) {
      const float* row = &rows_[id * kDim];
      table_.Assign({id}, Floats(row, row + kDim), {counts_[id]});
    }
    const std::pair<const char*, double> shares[] = {
        {"most", 0.97}, {"half", 0.5}, {"tenth", 0.1}, {"rare", 0.002},
        {"a", 0.3},     {"b", 0.3},    {"\xe9", 0.3},  {"unknown", 0}};
    for (const auto& [tag, share] : shares) {
      Ids ids;
      for (size_t id = 0; id < size; ++id) {
        if (has_[tag].emplace_back(random_.Uniform() < share))
          ids.push_back(id);
      }
      table_.Tag(ids, tags_.emplace_back(tag));
    }
  }

  void ExpectRightAnswerToARandomRequest() {
    const size_t count = OneOf({1, 3, 40});
    Floats queries = SmallIntegers(count);
    for (size_t q = 0; q < count; ++q) {
      if (Chance(0.2)) std::fill_n(&queries[q * kDim], kDim, 0);
    }
    const Asked asked = RandomRequest(count);
    Found expected;
    for (size_t q = 0; q < count; ++q)
      AppendBest(&queries[q * kDim], asked, Passing(asked, q), expected);
    table_.threads = SeveralThreads(OneOf({1, 1, 3}));
    const Found found = table_.Search(queries, asked);
    EXPECT_EQ(found.ids, expected.ids);
    EXPECT_EQ(found.scores, expected.scores);
  }

 private:
  bool Chance(double share) { return random_.Uniform() < share; }
  size_t OneOf(std::initializer_list<size_t> choices) {
    return choices.begin()[random_.Bits() % choices.size()];
  }
  Floats SmallIntegers(size_t rows) {
    Floats values(rows * kDim);
    for (float& value : values) value = random_.Bits() % 19 - 9.0;
    return values;
  }

  // Some of the keys and tags are padding, and some unknown.
  std::optional<IdLists> MaybeIds(size_t lists, size_t few, size_t many) {
    if (!Chance(0.3)) return std::nullopt;
    IdLists all(lists);
    for (Ids& ids : all) {
      ids.resize(OneOf({0, few, many}));
      for (int64_t& id : ids) id = random_.Bits() % (size_ + 6) - 1;
    }
    return all;
  }
  std::optional<TagLists> MaybeTags(size_t queries, size_t most) {
    if (!Chance(0.3)) return std::nullopt;
    TagLists all(OneOf({1, queries}));
    for (auto& tags : all) {
      tags.resize(OneOf({0, 1, 1, 2, most}));
      for (std::string& tag : tags) tag = tags_[random_.Bits() % tags_.size()];
    }
    return all;
  }
  Asked RandomRequest(size_t queries) {
    Asked asked = {OneOf({1, 7, 60})};
    asked.popular = Chance(0.5);
    asked.exclude = MaybeIds(queries, 5, size_ / 4);
    asked.allow = MaybeIds(1, 40, 3 * size_);
    asked.deny = MaybeIds(1, 3, 3 * size_);
    asked.among = MaybeIds(OneOf({1, queries}), 30, size_ / 4);
    asked.with_tags = MaybeTags(queries, 2);
    asked.with_any_tag = MaybeTags(queries, 7);
    asked.without_tags = MaybeTags(queries, 7);
    return asked;
  }

  Ids Passing(const Asked& asked, size_t q) const {
    std::vector<char> passes(size_, true);
    const auto by_keys = [&](const std::optional<IdLists>& lists, bool wanted) {
      if (!lists) return;
      std::vector<char> listed(size_ + 6);
      for (int64_t id : (*lists)[q % lists->size()]) listed[id + 1] = true;
      for (size_t id = 0; id < size_; ++id)
        passes[id] &= listed[id + 1] == wanted;
    };
    const auto by_tags = [&](const std::optional<TagLists>& lists,
                             bool (*is_enough)(size_t held, size_t of)) {
      if (!lists) return;
      std::vector<const char*> holders;
      for (const std::string& tag : (*lists)[q % lists->size()]) {
        if (!tag.empty()) holders.push_back(has_.at(tag).data());
      }
      for (size_t id = 0; id < size_; ++id) {
        size_t held = 0;
        for (const char* has : holders) held += has[id];
        passes[id] &= is_enough(held, holders.size());
      }
    };
    by_keys(asked.exclude, false);
    by_keys(asked.allow, true);
    by_keys(asked.deny, false);
    by_keys(asked.among, true);
    by_tags(asked.with_tags, [](size_t held, size_t of) { return held == of; });
    by_tags(asked.with_any_tag, [](size_t held, size_t) { return held > 0; });
    by_tags(asked.without_tags, [](size_t held, size_t) { return held == 0; });
    Ids ids;
    for (size_t id = 0; id < size_; ++id) {
      if (passes[id]) ids.push_back(id);
    }
    return ids;
  }

  void AppendBest(const float* query, const Asked& asked, const Ids& passing,
                  Found& found) const {
    const auto score = [&](int64_t id) {
      return Dot(query, &rows_[id * kDim], kDim);
    };
    const bool by_count = asked.popular && Dot(query, query, kDim) == 0;
    std::vector<std::pair<double, int64_t>> ranked;
    for (int64_t id : passing)
      ranked.emplace_back(by_count ? -counts_[id] : -score(id), id);
    const size_t filled = std::min(asked.k, ranked.size());
    std::partial_sort(ranked.begin(), ranked.begin() + filled, ranked.end());
    for (size_t i = 0; i < asked.k; ++i) {
      found.ids.push_back(i < filled ? ranked[i].second : kPadding);
      found.scores.push_back(i < filled ? score(ranked[i].second) : -INFINITY);
    }
  }

  const size_t size_;
  Random random_{0};
  const Floats rows_;
  Ids counts_;
  std::vector<std::string> tags_ = {""};
  std::map<std::string, std::vector<char>> has_;
  NumberedTable table_{NumberedOptions(kDim)};
};

TEST(FilterTest, AnyMixOfFiltersAppliesBeforeTheBestAreTaken) {
  for (size_t size : {300, 6000}) {
    Shop shop(size);
    for (int turn = 0; turn < 400 && !HasFailure(); ++turn) {
      SCOPED_TRACE(::testing::Message() << size << " rows, request " << turn);
      shop.ExpectRightAnswerToARandomRequest();
    }
  }
}

}  // namespace
}  // namespace carls::test
