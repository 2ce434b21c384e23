#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "kernels/base/threads.h"
#include "kernels/rows/instant.h"
#include "kernels/simd/codes.h"
#include "kernels/simd/screen.h"

namespace carls {

// A query of norm 0.5 to 1, or 0, coded for Centres.
simd::CodedQuery EncodeForCentres(const float* query, size_t dim);

// Numbered vectors of norm up to 1, each the mean direction of some rows. They
// are kept as codes alone, so every product with one is an estimate.
class Centres {
 public:
  explicit Centres(size_t dim) : dim_(dim) {}

  size_t size() const { return size_; }
  size_t bytes() const { return lines_.capacity() * sizeof(Line); }

  // New centres are zero.
  void Resize(size_t size);
  // Threads may set different centres at once.
  void Set(size_t number, const float* centre);
  void Copy(const Centres& from, size_t from_number, size_t to_number);

  // Writes query q's product with centre c to products[q · stride + c].
  void Multiply(absl::Span<const simd::CodedQuery> queries, float* products,
                size_t stride) const;
  // For each row, the centre at the smallest angle.
  std::vector<uint32_t> Nearest(const Instant& rows,
                                absl::Span<const RowId> list,
                                const Threads& threads) const;

 private:
  struct alignas(64) Line {
    mutable uint8_t bytes[64];  // A Block has no const form.
  };

  size_t LineOf(size_t number) const {
    return number / simd::kBlockRows * simd::BlockBytes(dim_) / sizeof(Line);
  }
  simd::Block BlockOf(size_t number) const {
    uint8_t* start = lines_[LineOf(number)].bytes;
    return {start, start + simd::CoarseBytes(dim_)};
  }
  simd::Tile TileFrom(size_t first, size_t most) const;
  void FindNearest(absl::Span<const simd::CodedQuery> queries,
                   uint32_t* nearest) const;

  size_t dim_;
  size_t size_ = 0;
  std::vector<Line> lines_;
};

// Centres for about `count` groups of these rows, by k-means on the directions
// of a sample. There are fewer if the rows do not divide so far.
Centres FindCentres(const Instant& rows, absl::Span<const RowId> list,
                    size_t count, const Threads& threads);

// Writes the mean of the rows' directions, and returns their largest norm.
double WriteMeanDirection(const Instant& rows, absl::Span<const RowId> list,
                          float* mean);

}  // namespace carls
