// A LocalStore with plain arguments and results, for tests of what writes do.
#pragma once

#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/store/local_store.h"
#include "tests/cpp/numbered_table.h"

namespace carls::test {

using Strings = std::vector<std::string>;
using Integers = std::vector<int64_t>;
using Rule = Optimizer::Rule;

inline constexpr Rule kAllRules[] = {Rule::kSgd, Rule::kAdagrad,
                                     Rule::kRowwiseAdagrad, Rule::kAdam,
                                     Rule::kFtrl};
inline constexpr ValueType kAllTypes[] = {
    ValueType::kFloat32, ValueType::kFloat16, ValueType::kBfloat16};

// With the defaults that Python would fill in.
inline Optimizer OptimizerOf(Rule rule, float rate) {
  const bool adam = rule == Rule::kAdam;
  Optimizer optimizer = {rule, rate, adam ? 0 : 0.1f, 1e-7, 0.9, 0.999};
  optimizer.ftrl.learning_rate_power = -0.5;
  return optimizer;
}

// By default, a row is minus the sum of its gradients.
inline TableOptions StoreOptions(int64_t dim = 1,
                                 Optimizer optimizer = {Rule::kSgd, 1},
                                 ValueType type = ValueType::kFloat32) {
  TableOptions options;
  options.name = "t";
  options.dim = dim;
  options.optimizer = optimizer;
  options.value_type = type;
  return options;
}

inline TableOptions Bounded(int64_t min_count, std::optional<int64_t> max_size,
                            TableOptions options = StoreOptions()) {
  options.min_count = min_count;
  options.max_size = max_size;
  return options;
}

// "k0", "k1" and so on.
inline Strings Numbered(size_t count, size_t first = 0) {
  Strings keys;
  while (keys.size() < count) keys.push_back(absl::StrCat("k", first++));
  return keys;
}

inline std::vector<Key> Views(const Strings& keys) {
  return {keys.begin(), keys.end()};
}

// `vectors` has a row for each key.
inline Gradient GradientOf(const Strings& keys, const Floats& vectors,
                           bool counted = true) {
  Gradient gradient;
  gradient.vectors = Buffer<float>::CopyOf(vectors);
  gradient.keys = OwnedKeys(Views(keys));
  for (int32_t i = 0; i < static_cast<int32_t>(keys.size()); ++i)
    gradient.key_terms.push_back({i, 1});
  gradient.counted = counted;
  gradient.Measure({});
  return gradient;
}

inline ::testing::AssertionResult Fails(const absl::Status& status,
                                        absl::StatusCode code,
                                        absl::string_view text) {
  return ::testing::AssertionResult(status.code() == code &&
                                    status.message().find(text) != text.npos)
         << status;
}
inline ::testing::AssertionResult IsRefused(const absl::Status& status,
                                            absl::string_view text) {
  return Fails(status, absl::StatusCode::kInvalidArgument, text);
}

inline std::unique_ptr<ByteSource> SourceOf(absl::string_view bytes) {
  return OpenCord(absl::Cord(bytes), "the save");
}

// What `write` gives to its sink.
inline std::string Written(absl::FunctionRef<void(ByteSink)> write) {
  std::string all;
  write([&](absl::string_view bytes) { all += bytes; });
  return all;
}

// A method that returns no status fails the test if its call fails.
class TestStore {
 public:
  explicit TestStore(const TableOptions& given = StoreOptions(),
                     std::shared_ptr<Budget> budget = nullptr)
      : options(given), local(given, budget) {}

  template <class Call>
  absl::Status Try(Call&& call) {
    return STATUS_OF(local.Run(call, threads));
  }
  template <class Call>
  Call Run(Call call) {
    ExpectOk(Try(call));
    return call;
  }

  void Add(const Strings& keys) { Run(calls::Add{Views(keys)}); }
  void Remove(const Strings& keys) { Run(calls::Remove{Views(keys)}); }
  void Assign(const Strings& keys, const Floats& values,
              const Integers& counts = {}) {
    Run(calls::Assign{{Views(keys), values, counts}});
  }
  absl::Status TryTag(const Strings& keys, const Strings& tags) {
    return Try(calls::Tag{
        Views(keys), {Views(tags), {0, static_cast<int64_t>(tags.size())}}});
  }
  void Tag(const Strings& keys, const Strings& tags) {
    ExpectOk(TryTag(keys, tags));
  }
  absl::Status TryStep(Gradient gradient) {
    return Try(calls::Apply{{&gradient, 1}});
  }
  void Step(Gradient gradient) { ExpectOk(TryStep(std::move(gradient))); }
  void Step(const Strings& keys, const Floats& vectors) {
    Step(GradientOf(keys, vectors));
  }
  // A step whose gradient is zero.
  void Count(const Strings& keys) {
    Step(keys, Floats(keys.size() * options.dim));
  }

  Stats Describe() { return Run(calls::Describe()).stats; }
  Floats Lookup(const Strings& keys, Unknown unknown = Unknown::kMean) {
    Floats values(keys.size() * options.dim);
    Run(calls::Lookup{Views(keys), unknown, absl::MakeSpan(values)});
    return values;
  }
  Floats Slots(const Strings& keys) {
    Floats state(keys.size() * options.optimizer.StateFloats(options.dim));
    Run(calls::Slots{Views(keys), absl::MakeSpan(state)});
    return state;
  }
  // These two give -1 for a key without a row.
  Integers Counts(const Strings& keys) { return Each<calls::Counts>(keys); }
  Integers LastSeen(const Strings& keys) { return Each<calls::LastSeen>(keys); }
  Strings Tags(const std::string& key) {
    const auto call = Run(calls::ListTags{{key}});
    return {call.tags.keys().begin(), call.tags.keys().end()};
  }
  // Sorted.
  Strings Stored() {
    Strings keys;
    Floats values;
    const auto allocate = [&](int64_t rows) {
      keys.resize(rows);
      values.resize(rows * options.dim);
      return values.data();
    };
    Run(calls::Export{allocate, [&](size_t i, Key key) { keys[i] = key; }});
    std::sort(keys.begin(), keys.end());
    return keys;
  }
  // A gradient that names these stored keys as negatives, each with this term.
  Gradient OfNegatives(const Strings& keys, Term term, const Floats& vector) {
    const AllRows all = Run(calls::CopyRows{Views(keys)}).all;
    Gradient gradient = GradientOf({}, vector);
    gradient.refs = Buffer<RowRef>(keys.size());
    gradient.ref_terms = Buffer<Term>::CopyOf(std::vector(keys.size(), term));
    for (size_t i = 0; i < keys.size(); ++i)
      gradient.refs[i] = all.refs[all.places[i]];
    gradient.Measure({});
    return gradient;
  }

  // Equal tables give equal bytes.
  std::string Save(calls::Succession succession = {},
                   const ClientState& client = {}) {
    return Written(
        [&](ByteSink sink) { Run(calls::Save{client, sink, succession}); });
  }
  absl::Status TryRestore(absl::string_view bytes,
                          bool optimizer_state = true) {
    return Try(calls::Restore{*SourceOf(bytes), optimizer_state});
  }
  void Restore(absl::string_view bytes, bool optimizer_state = true) {
    ExpectOk(TryRestore(bytes, optimizer_state));
  }
  // Of saves that follow each other.
  absl::Status TryRestoreSeries(const Strings& saves) {
    std::string all;
    std::vector<calls::Restore::Link> links;
    for (const std::string& save : saves) {
      all += save;
      links.push_back({"the save", save.size()});
    }
    return Try(calls::Restore{*SourceOf(all), true, links});
  }

  const TableOptions options;
  LocalStore local;
  Threads threads;

 private:
  template <class Call>
  Integers Each(const Strings& keys) {
    Integers numbers(keys.size());
    Run(Call{Views(keys), absl::MakeSpan(numbers)});
    return numbers;
  }
};

}  // namespace carls::test
