// Trained to convergence, the sampled losses give the true probabilities.

#include "tests/cpp/training.h"

namespace carls::test {
namespace {

// Trains one score for each key, and averages it over the second half.
Doubles TrainedScores(size_t keys, const std::vector<IdLists>& batches,
                      size_t steps, float rate, const LossOptions& loss) {
  TableOptions options = NumberedOptions(1);
  options.optimizer = {Optimizer::Rule::kAdagrad, rate, 1e-6, 1e-9};
  NumberedTable table(options);
  const Ids ids = Range(0, keys);
  table.Add(ids);
  const Floats ones(batches[0].size(), 1);
  Doubles means(keys);
  for (size_t step = 0; step < steps; ++step) {
    const IdLists& batch = batches[step % batches.size()];
    table.Apply(Differentiate(table, batch, ones, loss).to_rows);
    if (2 * step < steps || step % 10 > 0) continue;
    const Floats scores = table.Lookup(ids);
    for (size_t id = 0; id < keys; ++id) means[id] += scores[id] / (steps / 20);
  }
  return means;
}

// The key of rank r is a label in proportion to r to the power of -skew.
class Lessons {
 public:
  Lessons(size_t keys, size_t positives, double skew, size_t steps,
          size_t batch = 64)
      : batches_(steps, IdLists(batch)), shares_(keys) {
    Doubles ends(keys);
    for (size_t id = 0; id < keys; ++id) ends[id] = std::pow(id + 1, -skew);
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    Random random(0);
    for (IdLists& lists : batches_) {
      for (Ids& list : lists) {
        while (list.size() < positives) {
          const double point = random.Uniform() * ends.back();
          const int64_t id =
              std::lower_bound(ends.begin(), ends.end(), point) - ends.begin();
          if (Has(list, id)) continue;
          shares_[list.emplace_back(id)] += 1.0 / (steps * batch * positives);
        }
      }
    }
  }

  // The softmax of the scores diverges from the labels' shares by little.
  void ExpectLearned(Sampler sampler, size_t num_samples,
                     size_t hardest = 0) const {
    const Doubles scores = TrainedScores(
        shares_.size(), batches_, batches_.size(), 0.5,
        {sampler, num_samples, {}, {}, Reduction::kMean, hardest});
    const double log_sum = LogSumExp(scores);
    double divergence = 0;
    for (size_t id = 0; id < scores.size(); ++id) {
      if (shares_[id] > 0)
        divergence +=
            shares_[id] * (std::log(shares_[id]) - scores[id] + log_sum);
    }
    EXPECT_LE(divergence, 0.005)
        << scores.size() << " keys, " << num_samples << " slots";
  }

 private:
  std::vector<IdLists> batches_;
  Doubles shares_;
};

TEST(ConvergenceTest, TheSoftmaxLearnsTheProbabilitiesOfAFewKeys) {
  const Lessons two(2, 1, 3, 2000), five(5, 1, 1.7, 400), eight(8, 4, 2, 8000);
  ForEachSampler([&](Sampler sampler) {
    two.ExpectLearned(sampler, 2);
    five.ExpectLearned(sampler, 32);
    eight.ExpectLearned(sampler, 6);
  });
}

TEST(ConvergenceTest, TheSoftmaxLearnsTheProbabilitiesOfManyKeys) {
  for (size_t positives : {1, 4}) {
    const Lessons lessons(200, positives, 1, 5000, 128);
    ForEachSampler(
        [&](Sampler sampler) { lessons.ExpectLearned(sampler, 32); });
  }
}

TEST(ConvergenceTest, APositiveThatIsSeldomDrawnIsNotPushedDownByTheOthers) {
  Lessons(2000, 4, 1, 3000, 256).ExpectLearned({}, 16);
}

TEST(ConvergenceTest, TheHardestNegativesLearnTheProbabilities) {
  const Lessons eight(8, 1, 1.7, 800), fifty(50, 3, 1, 800);
  InParallel(2, [&](size_t shared) {
    const Sampler sampler = shared ? kSharedByFrequency : kByFrequency;
    eight.ExpectLearned(sampler, 6, 3);
    fifty.ExpectLearned(sampler, 24, 3);
  });
}

TEST(ConvergenceTest, SigmoidScoresAreProbabilitiesWithThirteenPositives) {
  Random random(0);
  std::vector<IdLists> batches(400, IdLists(64));
  for (IdLists& lists : batches) {
    for (Ids& list : lists) {
      const Ids all = Shuffled(Range(0, 199), random.Bits());
      list.assign(all.begin(), all.begin() + 13);
      // The last key is the rarest by rank, and nine times in ten a positive.
      if (random.Uniform() < 0.9) list[0] = 199;
    }
  }
  ForEachSampler([&](Sampler sampler) {
    Doubles chances =
        TrainedScores(200, batches, 5000, 0.3,
                      {sampler, 100, {Objective::Kind::kSigmoid, true, {}}});
    for (double& score : chances) score = 1 / (1 + 200 * std::exp(-score));
    EXPECT_NEAR(chances[199], 0.9, 0.04);
    EXPECT_NEAR(std::accumulate(&chances[0], &chances[199], 0.0), 12.1, 1.21);
  });
}

}  // namespace
}  // namespace carls::test
