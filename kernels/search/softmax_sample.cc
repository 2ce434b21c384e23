#include "kernels/search/softmax_sample.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "absl/numeric/bits.h"
#include "kernels/base/packed_matrix.h"
#include "kernels/loss/score_scan.h"
#include "kernels/model/similarity.h"

namespace carls {
namespace {

struct Drawn {
  // Orders the best first.
  bool operator<(const Drawn& other) const {
    return std::pair(-noisy, row) < std::pair(-other.noisy, other.row);
  }

  double noisy;
  float logit;
  RowId row;
};

// The rows of one part with the largest noisy logits, for one query.
class Reservoir {
 public:
  explicit Reservoir(Random random) : random_(random) {}

  void Add(RowId row, float logit, size_t size) {
    constexpr double kLog2 = 0.6931471805599454;  // Rounded up.
    const uint64_t bits = random_.Bits();
    // The noise is below -log(uniform), and so most rows need no logarithm.
    if (logit + kLog2 * (absl::countl_zero(bits) + 1) > threshold_)
      Admit(row, logit, bits, size);
  }

  const std::vector<Drawn>& drawn() const { return heap_; }

 private:
  void Admit(RowId row, float logit, uint64_t bits, size_t size) {
    const double uniform = ((bits >> 12) + 0.5) * 0x1p-52;
    const double noisy = logit - std::log(-std::log1p(-uniform));
    if (noisy <= threshold_) return;
    if (heap_.size() == size) {
      std::pop_heap(heap_.begin(), heap_.end());
      heap_.pop_back();
    }
    heap_.push_back({noisy, logit, row});
    std::push_heap(heap_.begin(), heap_.end());
    if (heap_.size() == size) threshold_ = heap_.front().noisy;
  }

  Random random_;
  double threshold_ = -HUGE_VAL;
  std::vector<Drawn> heap_;
};

// Queries [begin, end), scaled so that their scores are logits.
PackedMatrix PackQueries(const SearchRequest& request, size_t begin, size_t end,
                         size_t dim, size_t width) {
  std::vector<float> scaled((end - begin) * width, 1);  // A bias counts once.
  for (size_t q = begin; q < end; ++q)
    ScaleRow(&request.queries[q * dim], dim,
             {*request.cosine, *request.temperature},
             &scaled[(q - begin) * width]);
  return PackedMatrix::TransposeOf(scaled.data(), end - begin, width);
}

std::vector<Hole> HolesOf(const RowId* excluded,
                          absl::Span<const int64_t> starts) {
  std::vector<Hole> holes;
  for (size_t column = 0; column + 1 < starts.size(); ++column) {
    for (int64_t i = starts[column]; i < starts[column + 1]; ++i) {
      if (excluded[i] != kNoRow) holes.emplace_back(excluded[i], column);
    }
  }
  std::sort(holes.begin(), holes.end());
  return holes;
}

}  // namespace

void SampleFromSoftmax(const Instant& rows, Key padding,
                       const SearchRequest& request,
                       absl::Span<const RowId> excluded, Random random,
                       const KeySink& keys, absl::Span<float> log_probabilities,
                       const Threads& threads) {
  constexpr size_t kMostDrawn = 1 << 22;
  const size_t k = request.k;
  const size_t parts = PartCount(rows);
  const size_t at_once = std::clamp<size_t>(
      kMostDrawn / (std::min<size_t>(rows.size(), parts * k) + 1), 1, 128);
  threads.For(request.query_count(), at_once, [&](size_t begin, size_t end) {
    const size_t columns = end - begin;
    std::vector<Reservoir> reservoirs;
    for (size_t i = 0; i < parts * columns; ++i)
      reservoirs.emplace_back(
          random.Fork(begin + i % columns).Fork(i / columns));
    const auto totals = ScanScores(
        rows,
        PackQueries(request, begin, end, rows.dim(), rows.width()).panels(),
        *request.cosine,
        HolesOf(excluded.data(),
                request.filters.exclude->starts.subspan(begin, columns + 1)),
        [&](size_t part, RowId first, size_t count, const float* logits) {
          for (size_t c = 0; c < columns; ++c) {
            Reservoir& reservoir = reservoirs[part * columns + c];
            for (size_t i = 0; i < count; ++i)
              reservoir.Add(first + i, logits[i * columns + c], k);
          }
        },
        threads);
    for (size_t c = 0; c < columns; ++c) {
      if (!std::isfinite(totals[c].shift + totals[c].sum))
        Refuse("A score over the temperature, ", *request.temperature,
               ", is too large for float32.");
      std::vector<Drawn> all;
      for (size_t part = 0; part < parts; ++part) {
        const std::vector<Drawn>& drawn =
            reservoirs[part * columns + c].drawn();
        all.insert(all.end(), drawn.begin(), drawn.end());
      }
      const size_t found = std::min(k, all.size());
      std::partial_sort(all.begin(), all.begin() + found, all.end());
      const double log_sum = std::log(totals[c].sum);
      const bool for_merging = !request.ranks.empty();
      if (for_merging)
        request.log_totals[begin + c] = totals[c].shift + log_sum;
      const Instant::Reader reader(rows);
      for (size_t i = 0, place = (begin + c) * k; i < k; ++i, ++place) {
        if (for_merging)
          request.ranks[place] = i < found ? all[i].noisy : -HUGE_VAL;
        keys(place, i < found ? rows.key(all[i].row) : padding);
        log_probabilities[place] =
            i < found ? double{all[i].logit} - totals[c].shift - log_sum
                      : -HUGE_VAL;
      }
    }
  });
}

}  // namespace carls
