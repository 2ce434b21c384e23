#include "kernels/table/gradient.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

double SumOfMagnitudes(absl::Span<const Term> terms) {
  // Several sums, so that no addition waits for the last.
  constexpr size_t kSums = 8;
  double sums[kSums] = {};
  size_t i = 0;
  for (; i + kSums <= terms.size(); i += kSums) {
    for (size_t s = 0; s < kSums; ++s)
      sums[s] += std::abs(terms[i + s].coefficient);
  }
  for (; i < terms.size(); ++i) sums[0] += std::abs(terms[i].coefficient);
  return std::accumulate(sums, sums + kSums, 0.0);
}

}  // namespace

void Gradient::Measure(const Threads& threads) {
  constexpr size_t kGrain = 1 << 18;
  std::vector<float> largest(CeilDiv(vectors.size(), kGrain));
  threads.For(vectors.size(), kGrain, [&](size_t begin, size_t end) {
    largest[begin / kGrain] = simd::MaxAbs(&vectors[begin], end - begin);
  });
  const double coefficients =
      SumOfMagnitudes(key_terms) + SumOfMagnitudes(ref_terms);
  bound = coefficients * simd::MaxAbs(largest.data(), largest.size());
}

absl::Status Gradient::CheckFinite(absl::string_view table_name) const {
  if (std::isfinite(bound)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "The gradient of table \"", table_name, "\" is not finite: it holds ",
      std::isnan(bound) ? "NaN" : "infinity",
      ". The whole step was discarded, and the table is as it was."));
}

void Gradient::SetPositives(KeyLists lists, Key padding,
                            const Positives& positives,
                            absl::Span<const Term> terms) {
  std::vector<Key> listed;
  listed.reserve(lists.keys.size());
  key_terms.reserve(lists.keys.size());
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
