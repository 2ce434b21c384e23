// What a step does to values and to the optimizer's state.

#include <map>

#include "tests/cpp/random_writes.h"

namespace carls::test {
namespace {

// A row under the formulas of docs/training.md, in double precision.
struct PlainRow {
  PlainRow(const Optimizer& optimizer, const Floats& start)
      : values(start.begin(), start.end()),
        first(start.size()),
        squares(optimizer.SquareFloats(start.size()),
                optimizer.initial_accumulator) {}

  void Descend(const Optimizer& o, int step, const Doubles& gradient) {
    const double rate = o.learning_rate;
    if (o.rule == Rule::kRowwiseAdagrad) {
      for (double g : gradient) squares[0] += g * g / gradient.size();
    }
    for (size_t i = 0; i < values.size(); ++i) {
      const double g = gradient[i];
      double& value = values[i] *= 1 - rate * o.weight_decay;
      if (o.rule == Rule::kSgd) {
        value -= rate * g;
      } else if (o.rule == Rule::kAdagrad) {
        value -= rate * g / (std::sqrt(squares[i] += g * g) + o.epsilon);
      } else if (o.rule == Rule::kRowwiseAdagrad) {
        value -= rate * g / (std::sqrt(squares[0]) + o.epsilon);
      } else if (o.rule == Rule::kAdam) {
        first[i] += (g - first[i]) * (1 - o.beta_1);
        squares[i] += (g * g - squares[i]) * (1 - o.beta_2);
        value -= rate * std::sqrt(1 - std::pow(o.beta_2, step)) /
                 (1 - std::pow(o.beta_1, step)) * first[i] /
                 (std::sqrt(squares[i]) + o.epsilon);
      } else {
        const auto [power, l1, l2, shrinkage, beta] = o.ftrl;
        const double before = std::pow(squares[i], -power);
        const double after = std::pow(squares[i] += g * g, -power);
        first[i] += g + 2 * shrinkage * value - (after - before) / rate * value;
        value = (std::clamp<double>(first[i], -l1, l1) - first[i]) /
                ((after + beta) / rate + 2 * l2);
      }
    }
  }

  Doubles State(const Optimizer& optimizer) const {
    Doubles state = optimizer.rule >= Rule::kAdam ? first : Doubles();
    state.insert(state.end(), squares.begin(), squares.end());
    return state;
  }

  Doubles values, first, squares;
};

// Six steps, each of which names some keys twice, leaves some out, and may
// bring a new one.
void ExpectThePlainSteps(const Optimizer& optimizer, ValueType type,
                         size_t dim) {
  TableOptions options = StoreOptions(dim, optimizer, type);
  options.initializer = {Initializer::Kind::kUniform, {}, -2, 2};
  TestStore store(options);
  std::map<std::string, PlainRow> plain;
  // Rounding at random may move a value by a whole spacing.
  const double spacing[] = {2e-5, 0x1p-10, 0x1p-7};
  for (int step = 1; step <= 6; ++step) {
    Strings keys = Numbered(4, step / 2);
    keys.insert(keys.end(), {keys[0], keys[2]});
    // Every other step is too small to be clipped.
    const Floats vectors =
        Gaussian(keys.size() * dim, step, step % 2 ? 1 : 0.01);
    std::map<std::string, Doubles> sums;
    for (size_t i = 0; i < vectors.size(); ++i)
      sums.try_emplace(keys[i / dim], dim).first->second[i % dim] += vectors[i];
    double square = 0;
    for (const auto& [key, sum] : sums) {
      for (double g : sum) square += g * g;
    }
    for (auto& [key, sum] : sums) {
      for (double& g : sum)
        g *= std::min(
            1.0, optimizer.clip_norm.value_or(INFINITY) / std::sqrt(square));
      const Floats start = store.Lookup({key}, Unknown::kInitialValue);
      PlainRow& row = plain.try_emplace(key, optimizer, start).first->second;
      if (type != ValueType::kFloat32)
        row.values.assign(start.begin(), start.end());
      row.Descend(optimizer, step, sum);
    }
    store.Step(keys, vectors);
    for (const auto& [key, row] : plain) {
      ASSERT_TRUE(AreClose(store.Lookup({key}), row.values,
                           spacing[static_cast<int>(type)], 0.1));
      ASSERT_TRUE(AreClose(store.Slots({key}), row.State(optimizer), 2e-5, 1));
    }
  }
}

TEST(StepTest, EveryOptimizerFollowsItsFormulaOnEveryType) {
  std::vector<Optimizer> optimizers = {
      {Rule::kSgd, 0.1},
      {Rule::kAdagrad, 0.1, 0.01, 0},
      {Rule::kRowwiseAdagrad, 0.1, 0.5, 0.25},
      {Rule::kAdam, 0.05, 0, 1e-3, 0.8, 0.95},
      {Rule::kFtrl, 0.1, 0.1, 0, 0, 0, 0, {}, {-0.5, 0, 0, 0, 0}},
      {Rule::kFtrl, 0.3, 0.1, 0, 0, 0, 0, {}, {-0.5, 0.8, 0.3, 0.2, 0.7}},
      {Rule::kFtrl, 0.1, 0.1, 0, 0, 0, 0, {}, {-0.8, 0, 0, 0, 0}},
      {Rule::kFtrl, 0.1, 0, 0, 0, 0, 0, {}, {0, 0, 0, 0, 0}}};
  for (size_t i = 0, plain = optimizers.size(); i < 2 * plain; ++i) {
    Optimizer& more = optimizers.emplace_back(optimizers[i % plain]);
    more.weight_decay = 0.3;
    if (i >= plain) more.clip_norm = 1;
  }
  OnEachInstructionSet([&] {
    for (size_t i = 0; i < optimizers.size(); ++i) {
      for (ValueType type : kAllTypes) {
        for (size_t dim : {1, 5, 64, 83}) {
          SCOPED_TRACE(absl::StrCat(i, " ", NameOf(type), " ", dim));
          ExpectThePlainSteps(optimizers[i], type, dim);
        }
      }
    }
  });
}

TEST(StepTest, ARateFactorAndADecayHoldForOneStep) {
  for (const float weight_decay : {0.0f, 0.25f}) {
    TestStore store(StoreOptions(1, {Rule::kSgd, 1, 0, 0, 0, 0, weight_decay}));
    const auto step = [&](float rate_factor, float decay) {
      store.Assign({"a"}, {8});
      Gradient gradient = GradientOf({"a"}, {2});
      calls::Apply apply = {{&gradient, 1}};
      apply.rate_factor = rate_factor;
      apply.decay = decay;
      EXPECT_EQ(store.Try(apply).ok(), rate_factor > 0 && decay >= 0);
      return store.Lookup({"a"})[0];
    };
    // The optimizer's own decay wins, and follows the rate.
    EXPECT_EQ(step(0.5, 0.5), weight_decay > 0 ? 6 : 3);
    EXPECT_EQ(step(1, 0), weight_decay > 0 ? 4 : 6);
    EXPECT_EQ(step(0, 0), 8);
    EXPECT_EQ(step(1, -1), 8);
  }
}

Optimizer Clipped(float norm) { return {Rule::kSgd, 1, 0, 0, 0, 0, 0, norm}; }

TEST(StepTest, AGradientWhoseSquareIsBeyondFloat32IsClipped) {
  for (const float size : {1e-30f, 1e30f}) {
    TestStore store(StoreOptions(2, Clipped(size / 1000)));
    store.Step({"a"}, {3 * size, 4 * size});
    EXPECT_TRUE(
        AreClose(store.Lookup({"a"}), Doubles{-6e-4 * size, -8e-4 * size}));
  }
}

TEST(StepTest, ASmallGradientIsClippedBesideLargeTermsThatCancel) {
  for (const float size : {1e-25f, 1.0f}) {
    TestStore store(StoreOptions(2, Clipped(size)));
    store.Step({"a", "a", "b"}, {1e30, 0, -1e30, 0, 3 * size, 4 * size});
    EXPECT_TRUE(
        AreClose(store.Lookup({"b"}), Doubles{-0.6 * size, -0.8 * size}));
  }
}

TEST(StepTest, ANegativesOwnDirectionIsItsRowOverItsNormAndIsClippedToo) {
  for (const float clip_norm : {100.0f, 1.0f}) {
    TestStore store(StoreOptions(2, Clipped(clip_norm)));
    store.Assign({"a"}, {6, 8});
    store.Step(store.OfNegatives({"a"}, {Term::kOwnDirection, 5}, {}));
    const double move = std::min(clip_norm, 5.0f);
    EXPECT_TRUE(
        AreClose(store.Lookup({"a"}), Doubles{6 - 0.6 * move, 8 - 0.8 * move}));
  }
}

TEST(StepTest, AZeroGradientWithoutHistoryOrEpsilonMovesNothing) {
  for (Rule rule : kAllRules) {
    Optimizer optimizer = OptimizerOf(rule, 0.1);
    optimizer.epsilon = optimizer.initial_accumulator = 0;
    TestStore store(StoreOptions(2, optimizer));
    const Floats values = rule == Rule::kFtrl ? Floats{0, 0} : Floats{1, 2};
    store.Assign({"a"}, values);
    store.Count({"a"});
    EXPECT_EQ(store.Lookup({"a"}), values);
  }
}

TEST(StepTest, OneThatWouldOverflowChangesNothing) {
  const std::pair<Optimizer, float> cases[] = {
      {OptimizerOf(Rule::kSgd, 1e30), 1e30},
      {OptimizerOf(Rule::kAdagrad, 0.1), 1e25},
      {OptimizerOf(Rule::kRowwiseAdagrad, 0.1), 1e25},
      {OptimizerOf(Rule::kAdam, 0.1), 1e25},
      {OptimizerOf(Rule::kFtrl, 0.1), 1e25},
      {{Rule::kSgd, 1e20, 0, 0, 0, 0, 1e15}, 0},
      {{Rule::kAdagrad, 1e30, 0, 1e-37}, 1e-25},
      {{Rule::kAdam, 1e30, 0, 1e-37, 0.9, 0.999}, 1e-25}};
  for (const auto& [optimizer, size] : cases) {
    // It must not count or evict either.
    for (int64_t bound : {1, 2}) {
      TestStore store(Bounded(bound, 4 - bound, StoreOptions(1, optimizer)));
      store.Assign({"old", "a"}, {1, 1e6});
      const std::string before = store.Save();
      const int64_t bytes = store.Describe().bytes;
      EXPECT_TRUE(IsRefused(
          store.TryStep(GradientOf({"a", "b", "b", "c"}, Floats(4, size))),
          "would overflow"));
      EXPECT_TRUE(store.Save() == before);
      EXPECT_EQ(store.Describe().bytes, bytes);
    }
  }
}

TEST(StepTest, ManyCannotCreepPastTheLargestValue) {
  for (Rule rule : kAllRules) {
    for (ValueType type : kAllTypes) {
      const float largest = LargestOf(type);
      // FTRL's linear term is a value over the rate.
      TestStore store(StoreOptions(1, OptimizerOf(rule, largest / 8), type));
      absl::Status status;
      for (int step = 0; step < 60 && status.ok(); ++step)
        status = store.TryStep(GradientOf({"a"}, {-1}));
      EXPECT_TRUE(IsRefused(status, absl::StrCat("overflow ", NameOf(type))));
      EXPECT_GT(store.Lookup({"a"})[0], 0.75 * largest);
      EXPECT_LE(store.Lookup({"a"})[0], largest);
    }
  }
}

TEST(StepTest, SlotsFromElsewhereCannotDriveAdamPastFloat16) {
  const auto options =
      StoreOptions(1, OptimizerOf(Rule::kAdam, 0.1), ValueType::kFloat16);
  TestStore assigned(options), restored(options);
  assigned.Run(calls::Assign{{{"a"}, {1}, {}, {1}}});
  restored.Restore(assigned.Save());
  for (TestStore* store : {&assigned, &restored}) {
    EXPECT_TRUE(
        IsRefused(store->TryStep(GradientOf({"a"}, {0})), "overflow float16"));
    EXPECT_EQ(store->Lookup({"a"}), Floats{1});
  }
}

TEST(StepTest, AValueThatTheTypeCannotHoldChangesNothing) {
  for (const auto& [type, held, too_large] :
       {std::tuple(ValueType::kFloat16, 65519.0f, 65520.0f),
        std::tuple(ValueType::kBfloat16, 3.39e38f, 3.4e38f)}) {
    TestStore store(StoreOptions(1, {Rule::kSgd, 1}, type)), wide;
    store.Assign({"a", "b"}, {held, 1});
    wide.Assign({"a"}, {too_large});
    const std::string before = store.Save();
    const std::string overflow = absl::StrCat("overflow ", NameOf(type));
    EXPECT_TRUE(IsRefused(
        store.Try(calls::Assign{{{"b", "new"}, {2, -too_large}}}), overflow));
    EXPECT_TRUE(IsRefused(store.TryRestore(wide.Save()), overflow));
    EXPECT_TRUE(
        IsRefused(store.TryStep(GradientOf({"a"}, {-held / 1000})), overflow));
    EXPECT_TRUE(store.Save() == before);
    TableOptions options = store.options;
    options.initializer.values = {too_large};
    EXPECT_TRUE(IsRefused(STATUS_OF(Check(options)), overflow));
  }
}

// The finite values of a type, but for those near float32's denormals.
Floats EveryValueOf(ValueType type) {
  Floats values;
  for (uint32_t i = 0; i < 1 << 16; ++i) {
    const uint16_t bits = i;
    float value;
    simd::Widen(type, &bits, 1, &value);
    if (std::abs(value) <= LargestOf(type) &&
        (value == 0 || std::abs(value) > 1e-35))
      values.push_back(value);
  }
  return values;
}

TEST(ShortRowsTest, AStepOfZeroChangesNoValue) {
  OnEachInstructionSet([] {
    for (ValueType type : {ValueType::kFloat16, ValueType::kBfloat16}) {
      Floats values = EveryValueOf(type);
      const Strings keys = Numbered(CeilDiv(values.size(), 67));
      values.resize(keys.size() * 67);
      TestStore store(StoreOptions(67, {Rule::kSgd, 1}, type));
      store.Assign(keys, values);
      store.Count(keys);
      EXPECT_TRUE(store.Lookup(keys) == values);
    }
  });
}

TEST(ShortRowsTest, AStepRoundsUpAsOftenAsKeepsTheMean) {
  constexpr size_t kRows = 2000, kDim = 19;
  const std::tuple<ValueType, float, float> cases[] = {
      {ValueType::kFloat16, 1, 0x1p-10},
      {ValueType::kFloat16, -3, -0x1p-9},
      {ValueType::kFloat16, 0x1p-20, 0x1p-24},
      {ValueType::kBfloat16, -1, -0x1p-7}};
  OnEachInstructionSet([&] {
    for (const auto& [type, start, spacing] : cases) {
      const Strings keys = Numbered(kRows);
      TestStore store(StoreOptions(kDim, {Rule::kSgd, 1}, type));
      store.Assign(keys, Floats(kRows * kDim, start));
      store.Step(keys, Floats(kRows * kDim, -spacing / 4));
      Floats moved = store.Lookup(keys);
      Moments all;
      for (float& value : moved) {
        all.Add(value = (value - start) / spacing);
        ASSERT_TRUE(value == 0 || value == 1);
      }
      EXPECT_NEAR(all.mean(), 0.25, 0.012);
      // Neither rows nor columns move together.
      for (size_t a = 0; a < kDim; ++a) {
        for (size_t b = 0; b <= a; ++b) {
          Moments both;
          for (size_t at = 0; at < moved.size(); at += kDim)
            both.Add(moved[at + a] * moved[at + b]);
          EXPECT_NEAR(both.mean(), a == b ? 0.25 : 0.0625,
                      a == b ? 0.06 : 0.028);
        }
      }
    }
  });
}

TEST(ShortRowsTest, UpdatesFarBelowTheSpacingAddUp) {
  for (const auto& [type, spacing] :
       {std::pair(ValueType::kFloat16, 0x1p-10f),
        std::pair(ValueType::kBfloat16, 0x1p-7f)}) {
    TestStore store(StoreOptions(64, {Rule::kSgd, 1}, type));
    store.Assign(Numbered(50), Floats(50 * 64, 1));
    for (int step = 0; step < 40; ++step)
      store.Step(Numbered(50), Floats(50 * 64, -spacing / 20));
    Moments moved;
    for (float value : store.Lookup(Numbered(50)))
      moved.Add((value - 1) / spacing);
    // As a binomial of 40 draws.
    EXPECT_NEAR(moved.mean(), 2, 0.25);
    EXPECT_NEAR(std::pow(moved.deviation(), 2), 1.9, 0.25);
  }
}

TEST(ShortRowsTest, TheSeedAloneDecidesTheRounding) {
  for (ValueType type : {ValueType::kFloat16, ValueType::kBfloat16}) {
    const auto rounded = [&](uint64_t seed) {
      TableOptions options = StoreOptions(37, {Rule::kSgd, 1}, type);
      options.seed = seed;
      TestStore store(options);
      store.Assign(Numbered(9), Floats(9 * 37, 1));
      store.Step(Numbered(9), Floats(9 * 37, 0x1p-12));
      return store.Lookup(Numbered(9));
    };
    const Floats first = rounded(1);
    EXPECT_NE(rounded(2), first);
    OnEachInstructionSet([&] { EXPECT_EQ(rounded(1), first); });
  }
}

TEST(ShortRowsTest, AKeyReadsTheSameBeforeAndAfterItGetsARow) {
  for (ValueType type : kAllTypes) {
    TableOptions options = StoreOptions(7);
    options.initializer = {Initializer::Kind::kNormal, {}, 0, 0, 0.3, 0.05};
    TestStore wide(options);
    options.value_type = type;
    TestStore store(options);
    const Strings keys = Numbered(9);
    Floats expected;
    for (Unknown unknown : {Unknown::kMean, Unknown::kInitialValue}) {
      expected = wide.Lookup(keys, unknown);
      simd::Round(type, expected.data(), expected.size());
      EXPECT_EQ(store.Lookup(keys, unknown), expected);
    }
    store.Add(keys);
    EXPECT_EQ(store.Lookup(keys), expected);
  }
}

TEST(StepTest, ItsBitsDoNotDependOnTheThreads) {
  for (TableOptions options : VariedOptions()) {
    options.dim = 40;
    options.optimizer.clip_norm = 1;
    if (options.max_size) options.max_size = 4000;
    const auto trained = [&](size_t count) {
      TestStore store(options);
      store.threads = SeveralThreads(count);
      Random random(0);
      for (int step = 0; step < 2; ++step) {
        Strings keys(20'000);
        for (std::string& key : keys) key = absl::StrCat(random.Bits() % 6000);
        Floats vectors(keys.size() * 40);
        for (float& value : vectors) value = random.Uniform() - 0.5;
        store.Step(keys, vectors);
      }
      return store.Save();
    };
    EXPECT_TRUE(trained(1) == trained(7));
  }
}

}  // namespace
}  // namespace carls::test
