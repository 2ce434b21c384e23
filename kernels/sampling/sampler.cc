#include "kernels/sampling/sampler.h"

#include "kernels/model/row_map.h"

namespace carls {

Distribution::Distribution(Sampler::Distribution kind, RowId size,
                           std::shared_ptr<const FrequencyTree> tree)
    : kind_(kind), size_(size), tree_(std::move(tree)) {
  total_ = kind == Sampler::Distribution::kUniform      ? size
           : kind == Sampler::Distribution::kLogUniform ? std::log1p(size)
                                                        : tree_->total();
}

double Distribution::Weight(RowId row) const {
  switch (kind_) {
    case Sampler::Distribution::kLogUniform:
      return std::log1p(1 / ((row == kNoRow ? size_ : row) + 1.0));
    case Sampler::Distribution::kFrequency:
      return row == kNoRow ? 1 : tree_->weight(row);
    default:
      return 1;
  }
}

void Distribution::Draw(Random& random, absl::Span<RowId> out) const {
  if (kind_ == Sampler::Distribution::kFrequency)
    return tree_->Draw(random, out);
  const bool logarithmic = kind_ == Sampler::Distribution::kLogUniform;
  for (RowId& row : out) {
    const double point = random.Uniform() * total_;
    row = std::min<RowId>(logarithmic ? std::exp(point) - 1 : point, size_ - 1);
  }
}

namespace {

// Draws one list at a time, and redraws what it may not take. Where those rows
// hold most of a frequency tree's weight, it draws from the rest of the tree.
// If the list needs most of the table, it soon scans the table instead.
class ListDrawer {
 public:
  ListDrawer(const Distribution& distribution, bool unique)
      : distribution_(distribution), unique_(unique) {}

  // Fills `out` from the front and the rest with kNoRow. `excluded` is distinct
  // but for kNoRow.
  Correction Fill(absl::Span<const RowId> excluded, Random random,
                  absl::Span<RowId> out) {
    std::fill(out.begin(), out.end(), kNoRow);
    barred_.Reset(excluded.size() + (unique_ ? out.size() + 1 : 0));
    barred_rows_.clear();
    narrowed_ = false;
    barred_weight_ = 0;
    for (RowId row : excluded) {
      if (row != kNoRow) Bar(row);
    }
    const size_t candidates = distribution_.size() - barred_.size();
    if (out.empty() || candidates == 0) return {};
    if (!unique_) return WithReplacement(random, out);
    if (out.size() < candidates) return WithoutReplacement(random, out);
    size_t filled = 0;
    ForCandidates([&](RowId row) { out[filled++] = row; });
    return {};
  }

 private:
  // Whether the row was free until now.
  bool Bar(RowId row) {
    if (!barred_.Insert(row)) return false;
    barred_rows_.push_back(row);
    // Only a tree needs the weight of a unique draw, and others' is slow.
    if (!unique_ || distribution_.tree())
      barred_weight_ += distribution_.Weight(row);
    return true;
  }

  // The weight that DrawSome draws from, of which barred_weight_ is barred.
  double Reach() const {
    return narrowed_ ? remainder_.total() : distribution_.total();
  }
  bool IsCrowded() const {
    return distribution_.tree() != nullptr && barred_weight_ > 0.75 * Reach();
  }
  void Narrow() {
    std::sort(barred_rows_.begin(), barred_rows_.end());
    distribution_.tree()->Exclude(barred_rows_, remainder_);
    narrowed_ = true;
    barred_weight_ = 0;
  }
  void DrawSome(Random& random, absl::Span<RowId> out) const {
    narrowed_ ? distribution_.tree()->Draw(random, out, &remainder_)
              : distribution_.Draw(random, out);
  }

  template <class Visit>
  void ForCandidates(const Visit& visit) const {
    for (RowId row = 0; row < distribution_.size(); ++row) {
      if (!barred_.Contains(row)) visit(row);
    }
  }

  size_t Budget(size_t wanted) const {
    return 2 * wanted + distribution_.size();
  }

  Correction WithReplacement(Random& random, absl::Span<RowId> out) {
    if (IsCrowded()) Narrow();
    double weight_left = Reach() - barred_weight_;
    absl::Span<RowId> rest = out;
    for (size_t drawn = 0; !rest.empty() && drawn < Budget(out.size());) {
      DrawSome(random, rest);
      drawn += rest.size();
      const auto barred = [&](RowId row) { return barred_.Contains(row); };
      rest.remove_prefix(std::remove_if(rest.begin(), rest.end(), barred) -
                         rest.begin());
    }
    if (!rest.empty()) {
      std::vector<std::pair<double, RowId>> ends;
      weight_left = 0;
      ForCandidates([&](RowId row) {
        ends.emplace_back(weight_left += distribution_.Weight(row), row);
      });
      for (RowId& row : rest) {
        const std::pair point(random.Uniform() * weight_left, kNoRow);
        row = std::lower_bound(ends.begin(), ends.end() - 1, point)->second;
      }
    }
    return {Correction::Kind::kProportional, out.size() / weight_left};
  }

  // Each row arrives at the time Exp(1) / weight, and the earliest are taken.
  // Given the time of the next one, a row was taken with probability
  // 1 - exp(-weight · time). Draws with replacement on a Poisson clock give the
  // same first arrivals without a visit to every row.
  Correction WithoutReplacement(Random& random, absl::Span<RowId> out) {
    const size_t wanted = out.size() + 1;
    arrivals_.resize(wanted);
    absl::Span<RowId> rest = absl::MakeSpan(arrivals_);
    double time = 0;
    size_t untimed = 0;
    for (size_t drawn = 0; !rest.empty() && drawn < Budget(wanted);) {
      if (IsCrowded()) {
        time += SumOfExponentials(std::exchange(untimed, 0), random) / Reach();
        Narrow();
      }
      DrawSome(random, rest);
      drawn += rest.size();
      untimed += rest.size();
      size_t fresh = 0;
      for (RowId row : rest) {
        if (Bar(row)) rest[fresh++] = row;
      }
      rest.remove_prefix(fresh);
    }
    time += SumOfExponentials(untimed, random) / Reach();
    if (!rest.empty()) {
      // Waiting has no memory, so the others' clocks may start now.
      std::vector<std::pair<double, RowId>> waits;
      ForCandidates([&](RowId row) {
        waits.emplace_back(random.Exponential() / distribution_.Weight(row),
                           row);
      });
      std::partial_sort(waits.begin(), waits.begin() + rest.size(),
                        waits.end());
      for (size_t i = 0; i < rest.size(); ++i) rest[i] = waits[i].second;
      time += waits[rest.size() - 1].first;
    }
    std::copy_n(arrivals_.begin(), out.size(), out.begin());
    return {Correction::Kind::kClock, time};
  }

  static double SumOfExponentials(size_t count, Random& random) {
    // One logarithm serves as many factors as cannot underflow.
    constexpr size_t kFactors = 16;
    double sum = 0;
    for (size_t begin = 0; begin < count; begin += kFactors) {
      double product = 1;
      for (size_t i = begin; i < std::min(count, begin + kFactors); ++i) {
        product *= random.Uniform();
      }
      sum -= std::log(product);
    }
    return sum;
  }

  const Distribution& distribution_;
  const bool unique_;
  RowMap barred_;
  std::vector<RowId> barred_rows_;
  double barred_weight_ = 0;
  bool narrowed_ = false;
  FrequencyTree::Remainder remainder_;
  std::vector<RowId> arrivals_;
};

void WriteLogCounts(Correction correction, const Distribution& distribution,
                    absl::Span<const RowId> rows, float* out) {
  // Most rows weigh the same as the one before, and logarithms are slow.
  double weight = 0;
  float log_count = 0;
  for (RowId row : rows) {
    if (const double next = distribution.Weight(row); next != weight) {
      log_count = correction.LogCount(weight = next);
    }
    *out++ = log_count;
  }
}

}  // namespace

Draw DrawNegatives(const DrawRequest& request, const Distribution& distribution,
                   const Positives& positives,
                   absl::Span<const RowId> positive_rows, Random random,
                   const Threads& threads) {
  const bool shared = request.sampler.shared;
  const size_t lists = request.Lists(positives);
  Draw draw;
  draw.width = request.Width(positives);
  draw.rows = Buffer<RowId>(lists * draw.width);
  draw.log_counts = Buffer<float>(lists * draw.width);
  draw.positive_log_counts = Buffer<float>(positive_rows.size());

  draw.corrections.resize(lists);

  threads.For(lists, Grain(8 * draw.width), [&](size_t begin, size_t end) {
    ListDrawer drawer(distribution, request.IsUnique(positives));
    for (size_t list = begin; list < end; ++list) {
      const auto [first, last] = request.PositivesOf(positives, list);
      const auto own = positive_rows.subspan(first, last - first);

      const size_t wanted = request.Wanted(positives, list);
      const auto rows = draw.rows.span().subspan(list * draw.width, draw.width);
      const Correction correction = draw.corrections[list] = drawer.Fill(
          shared ? absl::Span<const RowId>() : own,
          random.Fork(request.StreamOf(positives, list)), rows.first(wanted));
      std::fill(rows.begin() + wanted, rows.end(), kNoRow);

      const size_t filled =
          std::find(rows.begin(), rows.end(), kNoRow) - rows.begin();
      float* log_counts = draw.log_counts.data() + list * draw.width;
      WriteLogCounts(correction, distribution, rows.first(filled), log_counts);
      std::fill(log_counts + filled, log_counts + draw.width, 0.0f);
      WriteLogCounts(correction, distribution, own,
                     draw.positive_log_counts.data() + first);
    }
  });
  return draw;
}

void DrawWithTimes(const DrawRequest& request, const Distribution& distribution,
                   const Positives& positives, const Rows& rows, Shard shard,
                   Random random, AllocateMemo allocate,
                   const Threads& threads) {
  const Buffer<RowId> positive_rows = rows.Find(positives.keys, threads);
  const Draw draw = DrawNegatives(request, distribution, positives,
                                  positive_rows, random.Fork(0), threads);
  const size_t lists = draw.corrections.size();
  const bool unique = request.IsUnique(positives);
  KeyListViews candidates = {{}, {0}};
  for (size_t list = 0; list < lists; ++list) {
    for (RowId row : draw.rows.span().subspan(list * draw.width, draw.width)) {
      if (row != kNoRow) candidates.keys.push_back(rows.key(row));
    }
    candidates.starts.push_back(candidates.keys.size());
  }
  const size_t count = candidates.keys.size();
  const auto [times, weights, reaches, positive_weights] =
      TimedDraw::Create(allocate, {rows.size()}, candidates.lists(),
                        {count, count, lists, positive_rows.size()});

  for (size_t list = 0; list < lists; ++list) {
    Random own = random.Fork(1).Fork(request.StreamOf(positives, list));
    const Correction correction = draw.corrections[list];
    const bool drew = correction.kind != Correction::Kind::kNone;
    const double reach = reaches[list] =
        unique ? (drew ? correction.rate : HUGE_VAL)
               : (drew ? request.Wanted(positives, list) / correction.rate : 0);
    const RowId* row = draw.rows.data() + list * draw.width;
    double clock = 0;
    for (int64_t i = candidates.starts[list]; i < candidates.starts[list + 1];
         ++i) {
      const double weight = weights[i] = distribution.Weight(*row++);
      // A first arrival, given that it came before the next one; or the next
      // tick of the shard's clock.
      times[i] =
          unique ? -std::log1p(own.Uniform() * std::expm1(-weight * reach)) /
                       weight
                 : clock += own.Exponential() / reach;
    }
  }
  for (size_t i = 0; i < positive_rows.size(); ++i) {
    positive_weights[i] = shard.Holds(Fingerprint(positives.keys[i]))
                              ? distribution.Weight(positive_rows[i])
                              : 0;
  }
}

}  // namespace carls
