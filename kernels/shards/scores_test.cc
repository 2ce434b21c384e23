// What a shard computes for a loss, against finite differences.

#include "kernels/shards/scores.h"

#include "tests/cpp/training.h"

namespace carls::test {
namespace {

constexpr size_t kInputs = 3, kShardRows = 5;

// The inputs, then the rows, then the temperature.
struct Operands {
  double Score(size_t input, size_t row) const {
    const double *x = &all[input * dim], *y = &all[(kInputs + row) * dim];
    const auto dot = [&](const double* a, const double* b) {
      return std::inner_product(a, a + dim, b, 0.0);
    };
    return dot(x, y) / all.back() /
           (cosine ? std::sqrt(dot(x, x) * dot(y, y)) : 1);
  }

  size_t dim;
  bool cosine;
  Doubles all;
};

// Takes its operands and upstream gradient, and fills in its results and its
// gradients by the inputs and the rows. Returns that by the temperature.
using Pass = absl::FunctionRef<float(
    ScaledRows inputs, const Floats& rows, const Floats& upstream,
    absl::Span<float> results, ScoreGradients to)>;

void ExpectPassOf(absl::FunctionRef<Doubles(const Operands&)> definition,
                  Pass pass) {
  for (size_t dim : {2, 7, 67, 128}) {
    for (bool cosine : {false, true}) {
      const Floats inputs = Gaussian(kInputs * dim, 0, 0.3);
      const Floats rows = Gaussian(kShardRows * dim, 1, 0.3);
      Operands operands = {dim, cosine, {inputs.begin(), inputs.end()}};
      operands.all.insert(operands.all.end(), rows.begin(), rows.end());
      operands.all.push_back(0.5);
      const Doubles expected = definition(operands);
      const Floats upstream = Gaussian(expected.size(), 2);
      const auto total = [&] {
        return std::inner_product(upstream.begin(), upstream.end(),
                                  definition(operands).begin(), 0.0);
      };
      Doubles slopes;
      for (double& value : operands.all)
        slopes.push_back(SlopeOf(total, value));
      OnEachInstructionSet([&] {
        Floats results(expected.size()), gradients(slopes.size());
        gradients.back() = pass({inputs, dim, {cosine, 0.5}, {}}, rows,
                                upstream, absl::MakeSpan(results),
                                {{&gradients[0], inputs.size()},
                                 {&gradients[inputs.size()], rows.size()}});
        EXPECT_TRUE(AreClose(results, expected)) << dim << " " << cosine;
        EXPECT_TRUE(AreClose(gradients, slopes)) << dim << " " << cosine;
      });
    }
  }
}

TEST(ShardScoresTest, PairsHaveTheirScoresAndGradients) {
  const std::vector<int32_t> examples = {0, 0, 2, 2, 2},
                             places = {4, 1, 1, 0, 0};
  ExpectPassOf(
      [&](const Operands& operands) {
        Doubles scores;
        for (size_t i = 0; i < places.size(); ++i)
          scores.push_back(operands.Score(examples[i], places[i]));
        return scores;
      },
      [&](ScaledRows inputs, const Floats& rows, const Floats& upstream,
          auto scores, ScoreGradients to) {
        const Pairs pairs = {std::move(inputs), rows, examples, places};
        ScorePairs(pairs, scores, {});
        return PairGradients(pairs, upstream, to, {});
      });
}

TEST(ShardScoresTest, LogSumsLeaveOutPositivesAndMaskedExamples) {
  const Labels labels({{3, 99, 0}, {}, {99}});
  const Ids ids = Range(0, kShardRows);
  const std::vector<Key> keys = KeysOf(ids);
  ExpectPassOf(
      [&](const Operands& operands) {
        Doubles sums(kInputs);
        for (int32_t e : labels.positives.unmasked) {
          Doubles scores;
          for (int64_t id : ids) {
            if (!Has(labels.ids[e], id))
              scores.push_back(operands.Score(e, id));
          }
          sums[e] = LogSumExp(scores);
        }
        return sums;
      },
      [&](ScaledRows inputs, const Floats& rows, const Floats& upstream,
          auto sums, ScoreGradients to) {
        const Scoring scoring = {
            {labels.positives, std::move(inputs)}, keys, rows};
        LogSums(scoring, sums, {});
        return LogSumGradients(scoring, upstream, to, {});
      });
}

}  // namespace
}  // namespace carls::test
