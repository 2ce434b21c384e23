#include "kernels/table/gradient.h"

#include <algorithm>
#include <cmath>

#include "kernels/simd/vectors.h"

namespace carls {

void Gradient::Measure(const Threads& threads) {
  constexpr size_t kGrain = 1 << 18;
  std::vector<float> largest(CeilDiv(vectors.size(), kGrain));
  threads.For(vectors.size(), kGrain, [&](size_t begin, size_t end) {
    largest[begin / kGrain] = simd::MaxAbs(&vectors[begin], end - begin);
  });
  double coefficients = 0;
  for (const auto* terms : {&key_terms, &ref_terms}) {
    for (Term term : *terms) coefficients += std::abs(term.coefficient);
  }
  bound = coefficients * simd::MaxAbs(largest.data(), largest.size());
}

void Gradient::SetPositives(KeyLists lists, Key padding,
                            const Positives& positives,
                            absl::Span<const Term> terms) {
  std::vector<Key> listed;
  size_t next = 0;
  for (size_t i = 0; i < lists.keys.size(); ++i) {
    if (lists.keys[i] == padding) continue;
    const bool first = next < terms.size() &&
                       static_cast<size_t>(positives.sources[next]) == i;
    listed.push_back(lists.keys[i]);
    key_terms.push_back(first ? terms[next++] : Term{0, 0});
  }
  keys = OwnedKeys(listed);
}

Gradient LookupGradient(Keys keys, Key padding,
                        absl::Span<const float> upstream, size_t dim,
                        const Threads& threads) {
  Gradient gradient;
  std::vector<Key> listed;
  std::vector<size_t> sources;
  listed.reserve(keys.size());
  sources.reserve(keys.size());
  gradient.key_terms.reserve(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    if (keys[i] == padding) continue;
    gradient.key_terms.push_back({static_cast<int32_t>(listed.size()), 1});
    listed.push_back(keys[i]);
    sources.push_back(i);
  }
  gradient.keys = OwnedKeys(listed);
  gradient.vectors = Buffer<float>(listed.size() * dim);
  threads.For(listed.size(), Grain(dim), [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      std::copy_n(&upstream[sources[i] * dim], dim, &gradient.vectors[i * dim]);
    }
  });
  return gradient;
}

}  // namespace carls
