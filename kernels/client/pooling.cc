#include "kernels/client/pooling.h"

#include <algorithm>
#include <vector>

#include "kernels/base/memory.h"
#include "kernels/simd/vectors.h"
#include "kernels/store/calls.h"

namespace carls {
namespace {

// The arrays are the factors, weights and sources of Bags, and the known rows.
using PoolMemo = PackedArrays<PoolHeader, float, float, uint32_t, RowId>;

// `products` are those of the bags' rows with their upstream gradients, times
// their factors. A factor depends on the weights too.
void WriteWeightGradients(const FeatureGradient& feature, size_t first_bag,
                          const PoolMemo::Contents& memo,
                          absl::Span<const float> products) {
  const auto& [factors, weights, sources, known] = memo.arrays;
  const absl::Span<float> gradients = *feature.to_weights;
  std::fill(gradients.begin(), gradients.end(), 0.0f);
  for (size_t bag = first_bag; bag < first_bag + feature.upstream.count;
       ++bag) {
    const size_t begin = memo.keys.starts[bag], end = memo.keys.starts[bag + 1];
    const double factor = factors[bag];
    double result = 0;
    for (size_t i = begin; i < end; ++i)
      result += double{weights[i]} * products[i];
    for (size_t i = begin; i < end; ++i) {
      if (sources[i] >= gradients.size()) RefuseForeignMemo();
      const double through_factor = feature.combiner == Combiner::kMean
                                        ? result * factor
                                    : feature.combiner == Combiner::kSqrtn
                                        ? result * factor * factor * weights[i]
                                        : 0;
      gradients[sources[i]] += products[i] - through_factor;
    }
  }
}

// Writes the vectors of one feature's bags, where the terms of their keys say.
void WriteVectors(BagRows<const float> upstream, const int64_t* starts,
                  const float* factors, size_t dim, size_t width,
                  const Gradient& gradient, const Threads& threads) {
  threads.For(upstream.count, 4 * Grain(dim), [&](size_t begin, size_t end) {
    for (size_t bag = begin; bag < end; begin = ++bag) {
      while (bag < end && starts[bag] < starts[bag + 1]) ++bag;
      if (bag == begin) continue;
      simd::ScaleRows(
          upstream[begin], upstream.stride, factors + begin, bag - begin, dim,
          &gradient.vectors[gradient.key_terms[starts[begin]].vector * width],
          width);
    }
  });
}

}  // namespace

void FinishBags(const Bags& bags, const float* sums, size_t dim,
                absl::Span<const BagRows<float>> results,
                const Threads& threads) {
  const float* factors = bags.factors().data();
  for (const BagRows<float>& result : results) {
    const bool is_done =
        result.data == sums && std::all_of(factors, factors + result.count,
                                           [](float x) { return x == 1; });
    threads.For(is_done ? 0 : result.count, 4 * Grain(dim),
                [&](size_t begin, size_t end) {
                  simd::ScaleRows(sums + begin * dim, dim, factors + begin,
                                  end - begin, dim, result[begin],
                                  result.stride);
                });
    sums += result.count * dim;
    factors += result.count;
  }
}

void WritePoolMemo(PoolHeader header, const Bags& bags, const KnownRows& known,
                   AllocateMemo allocate) {
  header.numbering = known.numbering;
  const auto [factors, weights, sources, rows] =
      PoolMemo::Create(allocate, header, bags.lists(),
                       {bags.factors().size(), bags.weights().size(),
                        bags.sources().size(), known.rows.size()});
  std::copy(known.rows.begin(), known.rows.end(), rows.begin());
  std::copy(bags.factors().begin(), bags.factors().end(), factors.begin());
  std::copy(bags.weights().begin(), bags.weights().end(), weights.begin());
  std::copy(bags.sources().begin(), bags.sources().end(), sources.begin());
}

Gradient PoolGradient(Client& table, absl::string_view bytes,
                      absl::Span<const FeatureGradient> features,
                      const Threads& threads) {
  const size_t dim = table.options().dim, width = table.options().width();
  PoolMemo::Contents memo = PoolMemo::Open(bytes, table.options().key_type);
  const auto [factors, weights, sources, known] = memo.arrays;
  const KeyLists bags = memo.keys.lists();
  size_t bag_count = 0;
  bool reads_rows = false;
  for (const FeatureGradient& feature : features) {
    bag_count += feature.upstream.count;
    reads_rows |= feature.to_weights.has_value();
  }
  if (bag_count != bags.size() || factors.size() != bag_count ||
      sources.size() != weights.size() ||
      ((reads_rows || !weights.empty()) && weights.size() != bags.keys.size()))
    RefuseForeignMemo();

  CheckMemory(4.0 * bag_count * dim + 24.0 * bags.keys.size(), "This gradient");
  // An empty bag gets no vector: its upstream gradient may be anything.
  std::vector<int64_t> starts(bags.starts.begin(), bags.starts.end());
  starts.erase(std::unique(starts.begin(), starts.end()), starts.end());
  Gradient gradient;
  gradient.origin = memo.header.origin;
  gradient.counted = memo.header.counted != 0;
  gradient.known = {Buffer<RowId>::CopyOf(known), memo.header.numbering};
  gradient.vectors = Buffer<float>((starts.size() - 1) * width);
  for (size_t at = dim; width > dim && at < gradient.vectors.size();
       at += width)
    gradient.vectors[at] = 0;
  gradient.key_terms.resize(bags.keys.size());
  for (int32_t v = 0; v + size_t{1} < starts.size(); ++v)
    std::fill_n(&gradient.key_terms[starts[v]], starts[v + 1] - starts[v],
                Term{v, 1});
  for (size_t i = 0; i < weights.size(); ++i)
    gradient.key_terms[i].coefficient = weights[i];
  size_t bag = 0;
  for (const FeatureGradient& feature : features) {
    WriteVectors(feature.upstream, &bags.starts[bag], factors.data() + bag, dim,
                 width, gradient, threads);
    bag += feature.upstream.count;
  }

  if (reads_rows) {
    const Buffer<float> products(bags.keys.size());
    table.Peek(calls::BagDots{{bags.keys, starts},
                              gradient.vectors.span(),
                              memo.header.unknown,
                              products.span()},
               threads);
    bag = 0;
    for (const FeatureGradient& feature : features) {
      if (feature.to_weights)
        WriteWeightGradients(feature, bag, memo, products.span());
      bag += feature.upstream.count;
    }
  }
  gradient.keys = std::move(memo.keys).Own();
  return gradient;
}

}  // namespace carls
