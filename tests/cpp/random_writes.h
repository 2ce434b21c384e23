// Seeded writes of every kind, for tests of what must follow them.
#pragma once

#include "tests/cpp/test_store.h"

namespace carls::test {

// Tables between which every part of a save occurs.
inline std::vector<TableOptions> VariedOptions() {
  std::vector<TableOptions> all = {
      StoreOptions(3, OptimizerOf(Rule::kAdagrad, 0.1)),
      Bounded(
          2, 280,
          StoreOptions(3, OptimizerOf(Rule::kAdam, 0.1), ValueType::kFloat16)),
      Bounded(1, 250,
              StoreOptions(3, OptimizerOf(Rule::kFtrl, 0.1),
                           ValueType::kBfloat16))};
  for (TableOptions& options : all) {
    options.initializer = {Initializer::Kind::kUniform, {}, -1, 1};
    options.sketch_bytes = kLeastSketchBytes;
  }
  return all;
}

class RandomWrites {
 public:
  // A new write needs a case in Write.
  static constexpr size_t kKinds = 11;
  static_assert(kKinds == std::variant_size_v<calls::Write>);
  static constexpr size_t kStep = 0;

  // Fills the store.
  explicit RandomWrites(TestStore& store) : store_(store) {
    Strings keys;
    while (keys.size() < 300) keys.push_back(KeyOf(keys.size()));
    store.Assign(keys, Gaussian(300 * store.options.dim, 0), Integers(300, 5));
    store.Tag({keys.begin(), keys.end() - 50}, {"first"});
    start_ = store.Save();
  }

  // Mostly the kinds that change a few rows.
  size_t NextKind() { return Below(Below(4) == 0 ? kKinds : 6); }

  void Write(size_t kind) {
    Strings keys(1 + Below(11));
    for (std::string& key : keys) key = KeyOf(Below(340));
    const Floats rows =
        Gaussian(keys.size() * store_.options.dim, random_.Bits());
    switch (kind) {
      case kStep:
        return Step(keys, rows);
      case 1:
        return store_.Add(keys);
      case 2:
        return store_.Assign(keys, rows, Integers(keys.size(), Below(9)));
      case 3:
        return store_.Remove(keys);
      case 4:
        return store_.Tag(keys, {absl::StrCat("tag ", Below(3))});
      case 5:
        return void(store_.Run(calls::Untag{Views(keys), {}}));
      case 6:
        return void(store_.Run(calls::SetClock{store_.Describe().clock + 2}));
      case 7:
        return void(store_.Run(calls::SetLearningRate{0.01f * (1 + Below(9))}));
      case 8:
        return void(store_.Run(calls::ScaleCounts{1.5}));
      case 9:
        return void(store_.Run(calls::Prune{0, 2}));
      case 10:
        return store_.Restore(start_);
    }
  }

  // The latest step, with the gradients that it applied.
  const calls::Apply& step() const { return step_; }

 private:
  // Every third is too long to lie in its row's record.
  static std::string KeyOf(size_t number) {
    return absl::StrCat(number % 3 == 0 ? "a long key, number " : "", number);
  }
  size_t Below(size_t end) { return random_.Bits() % end; }

  void Step(const Strings& keys, const Floats& rows) {
    const Strings stored = store_.Stored();
    const auto some = [&] { return Strings{stored[Below(stored.size())]}; };
    gradients_[0] = GradientOf(keys, rows);
    gradients_[0].cosine = Below(2);
    gradients_[1] = GradientOf(some(), rows, false);
    gradients_[2] = store_.OfNegatives(some(), {0, 0.5}, rows);
    gradients_[3] = store_.OfNegatives(some(), {Term::kOwnDirection, 2}, rows);
    step_ = {absl::MakeSpan(gradients_), 0.7};
    step_.rate_factor = 0.5;
    step_.decay = 0.01;
    store_.Run(step_);
  }

  TestStore& store_;
  Random random_{1};
  std::string start_;
  Gradient gradients_[4];
  calls::Apply step_;
};

}  // namespace carls::test
