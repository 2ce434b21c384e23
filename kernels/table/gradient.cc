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

}  // namespace carls
