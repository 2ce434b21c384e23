#include "kernels/model/initializer.h"

#include <cmath>
#include <utility>

#include "kernels/base/random.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

// Box-Muller on 23 random bits reaches 5.8 deviations.
constexpr double kMostDeviations = 6;

// Fills `row` with the pairs that convert(u, v) makes of two uniform numbers.
template <class Convert>
void FillPairs(Random random, absl::Span<float> row, const Convert& convert) {
  const auto uniform = [](uint32_t bits) {
    return (static_cast<int32_t>(bits >> 9) + 0.5f) * 0x1p-23f;
  };
  for (size_t i = 0; i < row.size(); i += 2) {
    const uint64_t bits = random.Bits();
    const auto [first, second] = convert(uniform(bits), uniform(bits >> 32));
    row[i] = first;
    if (i + 1 < row.size()) row[i + 1] = second;
  }
}

}  // namespace

void Initializer::Fill(uint64_t seed, uint64_t fingerprint,
                       absl::Span<float> row) const {
  const Random random =
      RandomStream(seed, Stream::kInitialValues).Fork(fingerprint);
  switch (kind) {
    case Kind::kConstant:
      return FillWithMean(row);
    case Kind::kUniform:
      return FillPairs(
          random, row,
          [from = double{low}, width = double{high} - low](float u, float v) {
            return std::pair<float, float>(from + u * width, from + v * width);
          });
    case Kind::kNormal:
      return FillPairs(random, row, [this](float u, float v) {
        const float radius = stddev * std::sqrt(-2 * std::log(u));
        const float angle = 6.2831853f * v;
        return std::pair(mean + radius * std::cos(angle),
                         mean + radius * std::sin(angle));
      });
  }
}

void Initializer::FillWithMean(absl::Span<float> row) const {
  if (!values.empty()) {
    std::copy(values.begin(), values.end(), row.begin());
  } else {
    std::fill(row.begin(), row.end(),
              kind == Kind::kUniform ? low / 2 + high / 2 : mean);
  }
}

double Initializer::Bound() const {
  return std::max<double>({simd::MaxAbs(values.data(), values.size()),
                           std::abs(low), std::abs(high),
                           std::abs(mean) + kMostDeviations * stddev});
}

}  // namespace carls
