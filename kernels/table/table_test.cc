#include "kernels/table/table.h"

#include <cmath>
#include <list>
#include <map>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/platform/guarded.h"
#include "kernels/store/local_store.h"

namespace carls {
namespace {

using testing::ContainsRegex;
using testing::ElementsAre;
using Texts = std::vector<std::string>;

// A framework made of vectors.
class VectorResults final : public Results {
 public:
  KeySink OutputKeys(int place, const Shape& shape) const override {
    shapes[place] = shape;
    keys.assign(ElementCount(shape), "?");
    return [this](size_t i, Key key) { keys[i] = key; };
  }
  void OutputTags(int, Keys tags) const override {
    keys.assign(tags.begin(), tags.end());
  }
  size_t KeyBytes() const override { return sizeof(std::string); }

  template <class T>
  std::vector<T> Numbers(int place) const {
    const T* first = reinterpret_cast<const T*>(numbers_.at(place).data());
    return std::vector<T>(first, first + ElementCount(shapes.at(place)));
  }

  mutable std::map<int, Shape> shapes;
  mutable Texts keys;

 private:
  void* Allocate(int place, const Shape& shape, const std::type_info&,
                 size_t element_bytes) const override {
    shapes[place] = shape;
    return (numbers_[place] = Buffer<char>(ElementCount(shape) * element_bytes))
        .data();
  }

  mutable std::map<int, Buffer<char>> numbers_;
};

class TableTest : public testing::Test {
 protected:
  static TableOptions Options() {
    TableOptions options;
    options.name = "t";
    options.dim = 2;
    return options;
  }

  TableTest() {
    table_.Assign(
        {Dense({"a", "b", "c"}, {3}), Floats({3, 0, 2, 0, 1, 0}, {3, 2})}, {});
    table_.Tag(Dense({"a", "b"}, {2}), Dense({"x", "y", "y", ""}, {2, 2}), {});
  }

  KeyArray Dense(Texts keys, Shape shape) {
    return KeyArray::OfStrings<std::string>(texts_.emplace_back(keys), shape);
  }
  KeyArray Ragged(Texts keys, std::vector<int64_t> splits, Shape lists = {}) {
    KeyArray array = Dense(keys, lists);
    array.splits = integers_.emplace_back(splits);
    return array;
  }
  Array<int64_t> Integers(std::vector<int64_t> values, Shape shape) {
    return {integers_.emplace_back(values), shape};
  }
  KeyArray IntegerKeys() { return KeyArray::Of(Integers({7}, {}).values, {1}); }
  Array<float> Floats(std::vector<float> values, Shape shape) {
    return {floats_.emplace_back(values), shape};
  }
  Array<float> Ones(Shape shape) {
    return Floats(std::vector<float>(ElementCount(shape), 1), shape);
  }

  // The keys that each of two queries finds, joined.
  Texts Found(FilterArrays filters, std::optional<float> temperature = {}) {
    SearchArrays search = {Ones({2, 2}), 3, false, filters};
    search.temperature = temperature;
    table_.Search(search, results_, {});
    const Texts& keys = results_.keys;
    return {keys[0] + keys[1] + keys[2], keys[3] + keys[4] + keys[5]};
  }

  static std::string Refusal(absl::FunctionRef<void()> call) {
    const absl::Status status = Guarded(call);
    EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument) << status;
    return std::string(status.message());
  }

  Table table_{Options(), Table::Role::kWriter};
  VectorResults results_;

 private:
  std::list<Texts> texts_;
  std::list<std::vector<int64_t>> integers_;
  std::list<std::vector<float>> floats_;
};

TEST_F(TableTest, ALookupHasTheShapeOfItsKeysAndViewsTheirBytes) {
  const KeyArray keys = Dense({"c", "", "a", "b"}, {2, 2});
  const ViewedKeys seen =
      table_.Lookup(keys, Unknown::kMean, false, results_, {});
  EXPECT_THAT(results_.shapes[0], ElementsAre(2, 2, 2));
  EXPECT_THAT(results_.Numbers<float>(0), ElementsAre(1, 0, 0, 0, 3, 0, 2, 0));
  EXPECT_EQ(seen[2].data(),
            static_cast<const std::string*>(keys.data)[2].data());
  table_.Lookup(Ragged({"a"}, {0, 0, 1}), Unknown::kMean, false, results_, {});
  EXPECT_THAT(results_.shapes[0], ElementsAre(1, 2));
}

TEST_F(TableTest, KeysMustHaveTheTablesTypeAndAtMost64KiB) {
  const auto counts = [&](KeyArray keys) { table_.Counts(keys, results_, {}); };
  EXPECT_EQ(Refusal([&] { counts(IntegerKeys()); }),
            "keys has dtype int64, but table \"t\" has string keys.");
  Texts many(50000, "a");  // More than one piece of the parallel pass.
  many.back().resize(kMaxKeyBytes);
  counts(Dense(many, {50000}));
  many.back() += "!";
  EXPECT_THAT(Refusal([&] { counts(Dense(many, {50000})); }),
              ContainsRegex("keys holds a key of 65537 bytes, at place 49999"));
}

TEST_F(TableTest, ABadAssignmentNamesItsArrayAndChangesNothing) {
  const KeyArray keys = Dense({"a", "new"}, {2});
  const std::pair<AssignmentArrays, const char*> cases[] = {
      {{keys, Ones({1, 2})}, R"(values has shape \[1,2\].*of shape \[2\])"},
      {{keys, Ones({2, 3})}, R"(values has shape \[2,3\].*must be 2)"},
      {{keys, Ones({})}, R"(values has shape \[\]. It is a scalar)"},
      {{keys, Floats({1, 1, 1, NAN}, {2, 2})}, "values holds nan in row 1"},
      {{keys, Ones({2, 2}), Integers({1}, {1})}, R"(counts has shape \[1\])"},
      {{keys, Ones({2, 2}), Integers({}, {0})}, R"(counts has shape \[0\])"},
      {{keys, Ones({2, 2}), Integers({1, -1}, {2})}, "One of counts is -1"},
      {{keys, Ones({2, 2}), {}, Ones({2})}, R"(slots has shape \[2\])"},
      {{keys, Ones({2, 2}), {}, Ones({})}, R"(slots has shape \[\])"},
  };
  for (const auto& bad : cases)
    EXPECT_THAT(Refusal([&] { table_.Assign(bad.first, {}); }),
                ContainsRegex(bad.second));
  calls::Export rows;
  table_.Export(rows, results_, {});
  EXPECT_THAT(results_.keys, ElementsAre("a", "b", "c"));
  EXPECT_THAT(results_.Numbers<float>(1), ElementsAre(3, 0, 2, 0, 1, 0));
}

TEST_F(TableTest, AFilterIsOneListForAllQueriesOrOneForEach) {
  const std::pair<FilterArrays, Texts> cases[] = {
      {{}, {"abc", "abc"}},
      {{{"exclude", Dense({"a", "b"}, {2})}}, {"bc", "ac"}},
      {{{"exclude", Dense({"a", "b"}, {1, 2})}}, {"c", "c"}},
      {{{"exclude", Dense({"a", "b", "c", ""}, {2, 2})}}, {"c", "ab"}},
      {{{"exclude", Ragged({"a", "c"}, {0, 0, 2})}}, {"abc", "b"}},
      {{{"exclude", Ragged({"a"}, {0, 1})}, {"deny", Dense({"c"}, {1})}},
       {"b", "b"}},
      {{{"allow", Dense({"c", "b"}, {2})}}, {"bc", "bc"}},
      {{{"allow", Dense({}, {0})}}, {"", ""}},
      {{{"among", Dense({"c", "b"}, {2})}}, {"c", "b"}},
      {{{"among", Dense({"c", "b"}, {1, 2})}}, {"bc", "bc"}},
      {{{"with_tags", Dense({"y"}, {})}}, {"ab", "ab"}},
      {{{"with_tags", Dense({"x", "y"}, {2})}}, {"a", "a"}},
      {{{"with_tags", Ragged({"y", "none"}, {0, 2, 2})}}, {"", "abc"}},
      {{{"with_any_tag", Ragged({"x", "none"}, {0, 2, 2})}}, {"a", ""}},
      {{{"without_tags", Dense({"x", "y"}, {2, 1})}}, {"bc", "c"}},
  };
  for (const auto& [filters, expected] : cases)
    EXPECT_EQ(Found(filters), expected);
  EXPECT_THAT(Found({{"exclude", Dense({"a", "b"}, {1, 2})}}, 1),
              ElementsAre("c", "c"));
}

TEST_F(TableTest, ABadFilterIsNamed) {
  const KeyArray one = Dense({"a"}, {1}), three = Dense(Texts(3), {3, 1});
  const std::pair<FilterArrays, const char*> cases[] = {
      {{{"exclude", three}}, R"(exclude has shape \[3,1\].*\[2\].* is deny)"},
      {{{"exclude", Dense({"a", "b"}, {1, 1, 2})}}, "exclude has shape"},
      {{{"exclude", Ragged({}, {0, 0, 0, 0})}}, "has 3 lists, but must have 2"},
      {{{"exclude", Ragged({}, {0, 0, 0}, {1, 2})}}, R"(has shape \[1,2\])"},
      {{{"exclude", Ragged({"a", "b"}, {0, 5, 2})}}, "must rise from 0 to 2"},
      {{{"exclude", Ragged({"a"}, {0, 2})}}, "must rise from 0 to 1"},
      {{{"among", three}}, "among has shape.* is allow"},
      {{{"allow", Dense({"a", "b"}, {1, 2})}}, R"(allow has shape \[1,2\])"},
      {{{"deny", Ragged({}, {0, 0, 0})}}, "deny is ragged.*one list"},
      {{{"deny", IntegerKeys()}}, "deny has dtype int64"},
      {{{"with_tags", IntegerKeys()}}, "with_tags has dtype int64, but tags"},
      {{{"with_tags", Dense({""}, {})}}, "with_tags is \"\", which is padding"},
      {{{"with_any_tag", three}}, "with_any_tag has shape"},
      {{{"without_tags", Dense({std::string(65537, 'x')}, {1})}},
       "without_tags holds a tag of 65537 bytes"},
      {{{"beside", one}}, "takes no filter beside"},
      {{{"deny", one}, {"deny", one}}, "deny must come once"},
  };
  for (const auto& bad : cases)
    EXPECT_THAT(Refusal([&] { Found(bad.first); }), ContainsRegex(bad.second));
  EXPECT_THAT(Refusal([&] { Found({{"allow", one}}, 1); }),
              ContainsRegex("takes no filter allow"));
}

TEST_F(TableTest, ASearchChecksItsQueriesAndTheSizeOfItsResult) {
  SearchArrays own = {Ones({2, 2}), 1};
  own.own = Dense({"a"}, {1});
  const std::pair<SearchArrays, const char*> cases[] = {
      {{Ones({2, 3}), 1}, R"(inputs has shape \[2,3\].*dim of table "t")"},
      {{Ones({2}), 0}, "k is 0"},
      {{Ones({2}), kMaxCount + 1}, "k is 1048577"},
      {{Ones({2}), 1, false, {}, 2}, "recall is 2"},
      {own, "The number of keys is 1"},
  };
  for (const auto& bad : cases)
    EXPECT_THAT(Refusal([&] { table_.Search(bad.first, results_, {}); }),
                ContainsRegex(bad.second));
  const absl::Status huge = Guarded(
      [&] { table_.Search({Ones({1 << 20, 2}), kMaxCount}, results_, {}); });
  EXPECT_TRUE(absl::IsResourceExhausted(huge)) << huge;
}

TEST_F(TableTest, AScoreNeedsAListForEachQuery) {
  table_.Score(Ones({2, 2}), Ragged({"c", "a", "?"}, {0, 1, 3}), false,
               results_, {});
  EXPECT_THAT(results_.Numbers<float>(0), ElementsAre(1, 3, -INFINITY));
  EXPECT_THAT(Refusal([&] {
                table_.Score(Ones({2, 2}), Dense({"a"}, {1, 1}), false,
                             results_, {});
              }),
              ContainsRegex(R"(keys has shape \[1,1\])"));
}

TEST_F(TableTest, APoolNeedsListsAndAWeightForEachKey) {
  const auto pool = [&](KeyArray keys, std::optional<Array<float>> weights) {
    table_.Pool({"bags", {keys}, Combiner::kMean, weights}, Unknown::kMean,
                results_, {});
  };
  pool(Ragged({"a", "c"}, {0, 2, 2}), Floats({3, 1}, {2}));
  EXPECT_THAT(results_.Numbers<float>(0), ElementsAre(2.5, 0, 0, 0));
  EXPECT_THAT(Refusal([&] { pool(Dense({"a"}, {1}), {}); }),
              ContainsRegex("bags has keys of shape.*a batch of lists"));
  EXPECT_THAT(Refusal([&] { pool(Dense({"a"}, {1, 1}), Ones({1})); }),
              ContainsRegex(R"(weights of bags have shape \[1\])"));
  EXPECT_THAT(Refusal([&] { pool(Ragged({"a"}, {1, 1}), {}); }),
              ContainsRegex("row splits of bags"));
}

TEST_F(TableTest, TagsAreOneForAllKeysOrAListForEach) {
  const KeyArray keys = Dense({"a", "c", "none"}, {3});
  EXPECT_EQ(table_.Tag(keys, Dense({"z"}, {}), {}), 1);
  table_.Untag(keys, Dense({"x", "z", "z"}, {3}), {});
  table_.Tags(keys, results_, {});
  EXPECT_THAT(results_.keys, ElementsAre("y", "z"));
  EXPECT_THAT(results_.Numbers<int64_t>(1), ElementsAre(0, 2, 2, 2));
  EXPECT_THAT(
      Refusal([&] { table_.Tag(keys, Dense({"x", "y"}, {2}), {}); }),
      ContainsRegex(R"(tags has shape \[2\], but must have shape \[3\])"));
}

TEST_F(TableTest, AReaderRefusesEveryWrite) {
  Table reader(Options(), Table::Role::kReader);
  const KeyArray key = Dense({"a"}, {});
  const std::function<void()> writes[] = {
      [&] { reader.Assign({key, Ones({2})}, {}); },
      [&] { reader.Remove(key, {}); },
      [&] { reader.Tag(key, key, {}); },
      [&] { reader.Untag(key, {}, {}); },
      [&] { reader.Run(calls::SetClock{1}, {}); },
  };
  for (const auto& write : writes) {
    const absl::Status status = Guarded(write);
    EXPECT_TRUE(absl::IsFailedPrecondition(status)) << status;
    EXPECT_THAT(status.message(), ContainsRegex("\"t\" is read-only"));
  }
  EXPECT_EQ(reader.Describe({}).rows, 0);
}

}  // namespace
}  // namespace carls
