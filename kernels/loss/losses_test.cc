// The losses, their gradients and their steps, against the definitions in
// docs/training.md and finite differences of those.

#include "kernels/loss/logits.h"
#include "tests/cpp/training.h"

namespace carls::test {
namespace {

constexpr Objective kSigmoid = {Objective::Kind::kSigmoid, true, {}};
constexpr Similarity kCosine = {true, 0.3};

// What is taken off a positive's score in its own term of the softmax.
double OwnLogCount(const Slots& slots, const Slot& own, Sampler sampler,
                   double table_size) {
  if (sampler.unique) return own.log_count;
  if (sampler.shared) return own.log_count - std::log1p(own.hits);
  if (slots.negatives.empty()) return 0;
  const double others = table_size - slots.positives.size();
  const double slot = others > 3 ? 1 : 1 - 1 / std::max(others, 1.0);
  return -std::log1p(slot * std::exp(-own.log_count));
}

// These two take an example's scores, those of the positives first. They leave
// the derivatives there and return the loss.
double SoftmaxByDefinition(const Slots& slots, Sampler sampler,
                           double table_size, Doubles& scores) {
  const size_t count = slots.positives.size();
  Doubles own(scores.begin(), scores.begin() + count), logits;
  for (const Slot& slot : slots.negatives)
    logits.push_back(scores[count + logits.size()] - slot.log_count);
  double of_negatives = LogSumExp(logits);
  const auto loss = [&] {
    double total = 0;
    for (size_t p = 0; p < count; ++p) {
      const double logit =
          own[p] - OwnLogCount(slots, slots.positives[p], sampler, table_size);
      const double log_sum = LogSumExp({logit, of_negatives});
      // Each other positive's share is damped by its variance as a negative.
      Doubles log_shares = {0};
      for (size_t other = 0; other < count; ++other) {
        if (other == p) continue;
        const double variance = std::expm1(-slots.positives[other].log_count);
        const double excess = variance * std::exp(own[other] - log_sum) - 0.5;
        log_shares.push_back(
            excess > 0 ? std::log((0.5 + std::log1p(excess)) / variance)
                       : own[other] - log_sum);
      }
      total += log_sum + LogSumExp(log_shares) - logit;
    }
    return total / count;
  };
  for (size_t p = 0; p < count; ++p) scores[p] = SlopeOf(loss, own[p]);
  const double slope = SlopeOf(loss, of_negatives);
  for (size_t i = 0; i < logits.size(); ++i)
    scores[count + i] = slope * std::exp(logits[i] - of_negatives);
  return loss();
}

double SigmoidByDefinition(const Slots& slots, const LossOptions& options,
                           double table_size, Doubles& scores) {
  const auto [kind, correct, offset, divide_labels] = options.objective;
  const size_t count = slots.positives.size();
  double total = 0;
  for (size_t i = 0; i < scores.size(); ++i) {
    const Slot& slot =
        i < count ? slots.positives[i] : slots.negatives[i - count];
    const double label = i >= count ? 0 : divide_labels ? 1.0 / count : 1;
    double logit = scores[i] - correct * slot.log_count +
                   offset.value_or(correct ? -std::log(table_size) : 0);
    const auto loss = [&] {
      return (std::max(logit, 0.0) + std::log1p(std::exp(-std::abs(logit))) -
              label * logit) /
             options.num_samples;
    };
    total += loss();
    scores[i] = SlopeOf(loss, logit);
  }
  return total;
}

// A table, a twin that shows the draws that it will make, and their rows as a
// dense matrix. That has one more row, for a key that starts without one.
class Twins {
 public:
  Twins(size_t dim, const Floats& values, bool adagrad = false)
      : dim_(dim), table_(OptionsFor(dim, adagrad)), twin_(table_.options()) {
    const Ids stored = Range(0, values.size() / dim);
    Ids counts(stored.size());
    std::fill_n(counts.begin(), std::min<size_t>(3, counts.size()), 4);
    for (NumberedTable* own : {&table_, &twin_})
      own->Assign(stored, values, counts);
    ids_ = Range(0, stored.size() + 1);
    accumulators_.assign(ids_.size() * dim, 0.01);
  }
  Twins(size_t rows, size_t dim, bool adagrad)
      : Twins(dim, Gaussian(rows * dim, 0, 1 / std::sqrt(dim)), adagrad) {}

  NumberedTable& table() { return table_; }

  void ExpectRightStep(const IdLists& positives, const Floats& inputs,
                       const LossOptions& options) {
    const Labels labels(positives);
    const std::vector<Slots> drawn = SlotsFor(labels, options);
    const bool reduced = options.reduction != Reduction::kNone;
    const Floats upstream = reduced ? Floats{-1.5} : Gaussian(drawn.size(), 3);
    const double divisor = options.reduction == Reduction::kMean
                               ? labels.positives.unmasked.size()
                               : 1;
    const double size = table_.Describe().rows;
    const Sampler sampler =
        options.sampler.value_or(Sampler{{}, 0, true, true});
    const bool sigmoid = options.objective.kind == kSigmoid.kind;
    Start(inputs, options.similarity);
    Doubles losses(upstream.size());
    double to_offset = 0;
    for (int32_t e : labels.positives.unmasked) {
      Doubles scores;
      for (int64_t id : IdsOf(drawn[e])) scores.push_back(ScoreOf(e, id));
      losses[reduced ? 0 : e] +=
          (sigmoid ? SigmoidByDefinition(drawn[e], options, size, scores)
                   : SoftmaxByDefinition(drawn[e], sampler, size, scores)) /
          divisor;
      const double* slope = scores.data();
      for (int64_t id : IdsOf(drawn[e])) {
        const double own = *slope++ * upstream[reduced ? 0 : e] / divisor;
        AddSlope(e, id, own);
        to_offset += sigmoid * own;
      }
    }
    Passes found = Differentiate(table_, positives, inputs, options, upstream);
    EXPECT_TRUE(AreClose(found.losses, losses));
    EXPECT_TRUE(AreClose({found.to_offset}, {to_offset}, 1e-5, 1));
    Finish(positives, found);
  }

  void ExpectRightLogits(const IdLists& positives, const Floats& inputs,
                         const LossOptions& options) {
    const Labels labels(positives);
    const std::vector<Slots> drawn = SlotsFor(labels, options);
    const size_t width = options.num_samples, total = drawn.size() * width;
    const DrawRequest request = {*options.sampler, width, false};
    Floats logits(total), marks(total), log_counts(total), mask(drawn.size());
    Ids ids(total);
    const Memo memo;
    LogitsOfSample(table_.Draw(request, labels.positives), {},
                   {labels.positives, {inputs, dim_, options.similarity, {}}},
                   request,
                   {logits.data(), marks.data(),
                    [&](size_t i, Key key) { ids[i] = Int64Value(key); },
                    mask.data(), log_counts.data(), nullptr, memo},
                   {});

    Start(inputs, options.similarity);
    const Floats upstream = Gaussian(total, 4);
    for (size_t e = 0; e < drawn.size(); ++e) {
      const auto& [own, negatives] = drawn[e];
      EXPECT_EQ(mask[e], !own.empty());
      size_t filled = 0;
      for (size_t i = e * width; i < (e + 1) * width && !own.empty(); ++i) {
        EXPECT_EQ(marks[i], i % width < own.size());
        if (ids[i] == kPadding) {
          EXPECT_TRUE(logits[i] == kVoidLogit && log_counts[i] == 0);
          continue;
        }
        const Slot& slot =
            marks[i] ? own.at(filled) : negatives.at(filled - own.size());
        ++filled;
        EXPECT_TRUE(ids[i] == slot.id && log_counts[i] == slot.log_count);
        EXPECT_NEAR(logits[i], ScoreOf(e, slot.id) - slot.log_count, 1e-5);
        AddSlope(e, slot.id, upstream[i]);
      }
      EXPECT_EQ(filled, own.size() + negatives.size());
    }
    Passes found = {{}, Floats(inputs.size())};
    SampledLogitsGradient(
        table_.options(),
        {memo.view(), inputs, upstream, absl::MakeSpan(found.to_inputs),
         found.to_temperature, &found.to_rows},
        {}, {});
    Finish(positives, found);
  }

 private:
  static TableOptions OptionsFor(size_t dim, bool adagrad) {
    TableOptions options = NumberedOptions(dim);
    options.initializer = {Initializer::Kind::kUniform, {}, -0.1, 0.3};
    options.optimizer = {Optimizer::Rule::kSgd, 0.5};
    if (adagrad)
      options.optimizer = {Optimizer::Rule::kAdagrad, 0.3, 0.01, 1e-3};
    return options;
  }

  static Ids IdsOf(const Slots& slots) {
    Ids ids;
    for (const Slot& slot : slots.positives) ids.push_back(slot.id);
    for (const Slot& slot : slots.negatives) ids.push_back(slot.id);
    return ids;
  }

  // The exact loss is that of a draw of every row.
  std::vector<Slots> SlotsFor(const Labels& labels,
                              const LossOptions& options) {
    if (options.sampler)
      return DrawSlots(twin_, labels, *options.sampler, options.num_samples);
    std::vector<Slots> all(labels.ids.size());
    const Ids stored = table_.Export().ids;
    for (size_t e = 0; e < all.size(); ++e) {
      for (int64_t id : ids_) {
        if (Has(labels.ids[e], id)) all[e].positives.push_back({id, 0});
      }
      for (int64_t id : stored) {
        if (!Has(labels.ids[e], id)) all[e].negatives.push_back({id, 0});
      }
    }
    return all;
  }

  // Vectors, and the gradient by them.
  struct Side {
    Floats values;
    Doubles norms = {}, gradient = {};
  };

  void Start(const Floats& inputs, Similarity similarity) {
    similarity_ = similarity;
    inputs_ = {inputs};
    rows_ = {table_.Lookup(ids_)};
    to_temperature_ = temperature_terms_ = 0;
    for (Side* side : {&inputs_, &rows_}) {
      side->gradient.resize(side->values.size());
      for (size_t i = 0; i < side->values.size(); i += dim_)
        side->norms.push_back(
            similarity.cosine ? NormOr1(&side->values[i], dim_) : 1);
    }
  }

  double ScoreOf(size_t example, size_t id) const {
    return Dot(&inputs_.values[example * dim_], &rows_.values[id * dim_],
               dim_) /
           (inputs_.norms[example] * rows_.norms[id] * similarity_.temperature);
  }

  // The chain rule, from a derivative by that score.
  void AddSlope(size_t example, size_t id, double slope) {
    const double score = ScoreOf(example, id), heat = similarity_.temperature;
    const auto add = [&](Side& to, size_t own, const Side& from, size_t other) {
      const double along = slope / (to.norms[own] * from.norms[other] * heat);
      const double back =
          similarity_.cosine * slope * score / (to.norms[own] * to.norms[own]);
      for (size_t i = 0; i < dim_; ++i) {
        to.gradient[own * dim_ + i] += along * from.values[other * dim_ + i] -
                                       back * to.values[own * dim_ + i];
      }
    };
    add(inputs_, example, rows_, id);
    add(rows_, id, inputs_, example);
    to_temperature_ -= slope * score / heat;
    temperature_terms_ += std::abs(slope * score / heat);
  }

  // Compares the gradients, and the rows and counts after the step.
  void Finish(const IdLists& positives, Passes& found) {
    EXPECT_TRUE(AreClose(found.to_inputs, inputs_.gradient, 1e-5, 1e-3));
    EXPECT_NEAR(found.to_temperature, to_temperature_,
                1e-5 * temperature_terms_ + 1e-9);
    const Optimizer& optimizer = table_.options().optimizer;
    Doubles expected = rows_.gradient;
    for (size_t i = 0; i < expected.size(); ++i) {
      double step = rows_.gradient[i];
      if (optimizer.rule == Optimizer::Rule::kAdagrad)
        step /= std::sqrt(accumulators_[i] += step * step) + optimizer.epsilon;
      expected[i] = rows_.values[i] - optimizer.learning_rate * step;
    }
    table_.Apply(std::move(found.to_rows));
    EXPECT_TRUE(AreClose(table_.Lookup(ids_), expected));

    Ids counted;
    for (const Ids& list : positives) {
      std::remove_copy(list.begin(), list.end(), std::back_inserter(counted),
                       kPadding);
    }
    twin_.Train(counted, Floats(counted.size() * dim_));
    EXPECT_EQ(table_.Export().counts, twin_.Export().counts);
  }

  const size_t dim_;
  NumberedTable table_, twin_;
  Ids ids_;
  Doubles accumulators_;
  Similarity similarity_;
  Side inputs_, rows_;
  double to_temperature_, temperature_terms_;
};

// For 30 rows: with padding, a repeat, a masked example and a new key.
IdLists MixedPositives() {
  return {{1},      {kPadding, 2, 3, 2}, {kPadding}, {4, 30, 1, 5, 6}, {30},
          {0, 7, 8}};
}

IdLists RandomPositives(size_t examples, size_t each, size_t keys) {
  Random random(0);
  IdLists lists(examples, Ids(each));
  for (Ids& list : lists) {
    for (int64_t& id : list) id = random.Bits() % keys;
  }
  return lists;
}

// Calls `body` with each objective, similarity, reduction and optimizer.
void ForEachWay(
    LossOptions options,
    absl::FunctionRef<void(const LossOptions&, bool adagrad)> body) {
  const Objective objectives[] = {{},
                                  kSigmoid,
                                  {kSigmoid.kind, false, {}},
                                  {kSigmoid.kind, false, 1.5},
                                  {kSigmoid.kind, true, -2, true}};
  const Similarity similarities[] = {{}, kCosine, {true, 1}, {false, 0.4}};
  for (int way = 0; way < (options.sampler ? 5 : 1) * 24; ++way) {
    SCOPED_TRACE(::testing::Message() << "way " << way);
    options.reduction = static_cast<Reduction>(way % 3);
    options.similarity = similarities[way / 3 % 4];
    options.objective = objectives[way / 24];
    body(options, way / 12 % 2);
  }
}

void ExpectTwoRightSteps(const LossOptions& options, bool adagrad) {
  Twins twins(30, 5, adagrad);
  for (int step = 0; step < 2; ++step)
    twins.ExpectRightStep(MixedPositives(), Gaussian(6 * 5, 2), options);
}

TEST(LossTest, EverySampledLossTakesTheStepOfItsDefinition) {
  ForEachSampler(
      [](Sampler sampler) { ForEachWay({sampler, 12}, ExpectTwoRightSteps); });
}

TEST(LossTest, TheExactLossTakesTheStepOfItsDefinition) {
  ForEachWay({}, ExpectTwoRightSteps);
}

TEST(LossTest, LogitsAreTheCorrectedScoresOfADrawAndPassTheirGradientsOn) {
  ForEachSampler([](Sampler sampler) {
    for (Similarity similarity :
         {Similarity(), kCosine, {true, 1}, {false, 0.4}}) {
      Twins(30, 5, true)
          .ExpectRightLogits(MixedPositives(), Gaussian(6 * 5, 2),
                             {sampler, 12, {}, similarity});
    }
  });
}

TEST(LossTest, EveryInstructionSetTrainsAnyDim) {
  const IdLists positives = RandomPositives(59, 2, 90);
  OnEachInstructionSet([&] {
    InParallel(2, [&](size_t shared) {
      const Sampler sampler = shared ? kSharedByFrequency : kByFrequency;
      for (size_t dim : {1, 7, 24, 67, 128, 601}) {
        SCOPED_TRACE(::testing::Message()
                     << "dim " << dim << ", shared " << shared);
        const Floats inputs = Gaussian(59 * dim, 1);
        for (Objective objective : {Objective(), kSigmoid}) {
          Twins(90, dim, true)
              .ExpectRightStep(positives, inputs, {sampler, 45, objective});
        }
        if (dim == 1) continue;  // Its cosines have no gradient.
        Twins(90, dim, false)
            .ExpectRightStep(positives, inputs,
                             {sampler, 45, {}, kCosine, Reduction::kNone});
      }
    });
  });
}

TEST(LossTest, BatchesDrawsAndTablesLargerThanATileTrainOnSeveralThreads) {
  struct Case {
    size_t rows, batch, dim;
    LossOptions options;
  };
  const Case cases[] = {{3000, 560, 9, {kByFrequency, 1300}},
                        {3000, 560, 9, {kSharedByFrequency, 1300}},
                        {1100, 203, 130, {}},
                        {97, 49, 17, {}},
                        {1, 1, 1, {}}};
  OnEachInstructionSet([&] {
    InParallel(2 * std::size(cases), [&](size_t number) {
      auto [rows, batch, dim, options] = cases[number / 2];
      SCOPED_TRACE(::testing::Message() << "case " << number);
      if (number % 2 == 1) options.reduction = Reduction::kNone;
      if (number % 2 == 0 && options.sampler) return;
      IdLists positives = RandomPositives(batch, 2, rows);
      positives[0][1] = rows;
      Twins twins(rows, dim, false);
      twins.table().threads = SeveralThreads(3);
      twins.ExpectRightStep(positives, Gaussian(batch * dim, 1), options);
    });
  });
}

TEST(LossTest, TinyTablesAndZeroVectorsTakeTheirSteps) {
  ForEachSampler([](Sampler sampler) {
    for (int64_t rows : {0, 1, 3}) {
      for (Objective objective : {Objective(), {kSigmoid.kind, true, 0}}) {
        Twins(rows, 4, false)
            .ExpectRightStep({{0}, {rows}}, Gaussian(8, 1),
                             {sampler, 100, objective});
      }
    }
    Floats rows = Gaussian(30 * 5, 0), inputs = Gaussian(6 * 5, 2);
    std::fill_n(rows.begin(), 4 * 5, 0);
    std::fill_n(inputs.begin(), 5, 0);
    for (std::optional<Sampler> own : {std::optional(sampler), {}})
      Twins(5, rows).ExpectRightStep(MixedPositives(), inputs,
                                     {own, 12, {}, kCosine});
  });
}

TEST(LossTest, ScoresTooLargeForAnExponentialGiveTheRightStep) {
  const LossOptions all[] = {{},
                             {{}, 0, {}, {}, Reduction::kNone},
                             {kByFrequency, 9},
                             {kSharedByFrequency, 9},
                             {kByFrequency, 9, kSigmoid},
                             {kSharedByFrequency, 9, kSigmoid}};
  for (const LossOptions& options : all) {
    SCOPED_TRACE(&options - all);
    Twins(1, {300, 299, -300, 301})
        .ExpectRightStep({{2}, {0}}, {1, -1}, options);
  }
}

TEST(LossTest, PaddingAndMaskedExamplesChangeNoBit) {
  IdLists padded = MixedPositives();
  const Floats inputs = Gaussian(6 * 5, 0);
  Floats more = inputs;
  for (Ids& list : padded) list.insert(list.begin(), 2, kPadding);
  for (int place : {4, 0}) {
    padded.insert(padded.begin() + place, Ids{kPadding});
    more.insert(more.begin() + 5 * place, 5, NAN);
  }
  ForEachSampler([&](Sampler sampler) {
    for (Objective objective : {Objective(), kSigmoid}) {
      const auto step = [&](const IdLists& positives, const Floats& batch) {
        NumberedTable table(5, Gaussian(30 * 5, 1));
        Passes passes =
            Differentiate(table, positives, batch, {sampler, 9, objective});
        table.Apply(std::move(passes.to_rows));
        return std::pair(passes.losses, table.Export().values);
      };
      EXPECT_EQ(step(padded, more), step(MixedPositives(), inputs));
    }
  });
}

TEST(LossTest, TheExactLossOfAStoreIsTheCrossEntropyOverAllRows) {
  const size_t cases[][3] = {
      {0, 3, 4}, {40, 1, 7}, {2500, 33, 300}, {90, 700, 9}};
  for (const auto& shape : cases) {
    const size_t size = shape[0], dim = shape[1], batch = shape[2];
    // The last three keys are unknown, and read as the initializer's mean.
    const Floats rows = Gaussian(size * dim, 0),
                 inputs = Gaussian(batch * dim, 1);
    const Floats mean(dim, 0.25);
    IdLists lists = RandomPositives(batch, 3, 10);
    Doubles expected;
    for (size_t e = 0; e < batch; ++e) {
      for (int64_t& id : lists[e])
        id = id > 7 ? kPadding : std::max<int64_t>(size + 2 - id, kPadding);
      Doubles all, own;
      for (size_t id = 0; id < size + 3; ++id) {
        const float* row = id < size ? &rows[id * dim] : mean.data();
        const double score = Dot(&inputs[e * dim], row, dim);
        if (Has(lists[e], id)) own.push_back(score);
        if (Has(lists[e], id) || id < size) all.push_back(score);
      }
      if (own.empty()) continue;
      expected.push_back(LogSumExp(all) -
                         std::accumulate(own.begin(), own.end(), 0.0) /
                             own.size());
    }
    TableOptions options = NumberedOptions(dim);
    options.initializer = {Initializer::Kind::kNormal, {}, 0, 0, 0.25, 1};
    const Labels labels(lists);
    OnEachInstructionSet([&] {
      NumberedTable table(options);
      table.Assign(Range(0, size), rows);
      Floats losses(expected.size());
      table.Run(calls::ExactLoss{{&labels.positives, inputs},
                                 absl::MakeSpan(losses)});
      EXPECT_TRUE(AreClose(losses, expected)) << size;
    });
  }
}

TEST(HardestTest, TakingEveryRowGivesTheExactStep) {
  ForEachSampler([](Sampler sampler) {
    for (bool cosine : {false, true}) {
      const auto step = [&](std::optional<Sampler> own, size_t hardest) {
        NumberedTable table(5, Gaussian(12 * 5, 0));
        Passes passes = Differentiate(
            table, MixedPositives(), Gaussian(6 * 5, 1),
            {own, 30, {}, {cosine, 0.5}, Reduction::kNone, hardest},
            Floats(6, 1));
        table.Apply(std::move(passes.to_rows));
        return std::tuple(passes.losses, passes.to_inputs, table.Export());
      };
      const auto [losses, to_inputs, rows] = step(sampler, 12);
      const auto [exact, exact_to_inputs, exact_rows] = step({}, 0);
      EXPECT_TRUE(AreClose(losses, exact));
      EXPECT_TRUE(AreClose(to_inputs, exact_to_inputs));
      EXPECT_TRUE(AreClose(rows.values, exact_rows.values));
      EXPECT_EQ(rows.counts, exact_rows.counts);
    }
  });
}

TEST(HardestTest, TheSumOverTheNegativesStaysUnbiasedAndVariesLess) {
  Floats scores = {5, 4, 3, 2.5};
  for (int i = 0; i < 36; ++i) scores.push_back(0.7 * std::sin(i));
  const double exact = std::exp(LogSumExp({scores.begin() + 1, scores.end()}));
  Ids counts(40);
  std::fill_n(&counts[10], 10, 3);
  ForEachSampler([&](Sampler sampler) {
    NumberedTable table(1, scores, counts);
    Moments sums;
    for (int draw = 0; draw < 3000; ++draw) {
      const Passes passes =
          Differentiate(table, {{0}}, {1}, {sampler, 10, {}, {}, {}, 3});
      // The positive is the best key, so it is not corrected.
      sums.Add(std::expm1(passes.losses[0]) * std::exp(scores[0]));
    }
    EXPECT_LT(sums.ErrorsFrom(exact), 4);
    EXPECT_LT(sums.deviation(), 0.25 * exact);
  });
}

}  // namespace
}  // namespace carls::test
