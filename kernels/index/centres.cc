#include "kernels/index/centres.h"

#include <algorithm>
#include <cmath>

#include "kernels/base/memory.h"
#include "kernels/base/random.h"
#include "kernels/model/similarity.h"
#include "kernels/simd/vectors.h"

namespace carls {

using simd::kBlockRows;

simd::CodedQuery EncodeForCentres(const float* query, size_t dim) {
  simd::CodedQuery coded = simd::EncodeQuery(query, dim);
  coded.norm = coded.error = 0;
  return coded;
}

void Centres::Resize(size_t size) {
  const size_t lines = LineOf(RoundUp(size, kBlockRows));
  if (lines > lines_.capacity()) lines_.reserve(lines + lines / 8);
  lines_.resize(lines);
  for (; size_ < size; ++size_) {
    simd::BlockHeader& header = BlockOf(size_).header();
    header.ids[size_ % kBlockRows] = size_;
    header.scales[size_ % kBlockRows] = 0;
  }
  size_ = size;
}

void Centres::Set(size_t number, const float* centre) {
  const double norm = simd::Norm(centre, dim_);
  simd::EncodeRow(centre, dim_, 1 / std::max(norm, 1e-6), number % kBlockRows,
                  BlockOf(number));
}

void Centres::Copy(const Centres& from, size_t from_number, size_t to_number) {
  simd::CopyRow(from.BlockOf(from_number), from_number % kBlockRows, dim_,
                BlockOf(to_number), to_number % kBlockRows);
  BlockOf(to_number).header().ids[to_number % kBlockRows] = to_number;
}

simd::Tile Centres::TileFrom(size_t first, size_t most) const {
  simd::Tile tile;
  tile.rows = std::min({most, simd::TileRows(dim_), size_ - first});
  for (size_t b = 0; b * kBlockRows < tile.rows; ++b)
    tile.blocks[b] = BlockOf(first + b * kBlockRows);
  return tile;
}

void Centres::Multiply(absl::Span<const simd::CodedQuery> queries,
                       float* products, size_t stride) const {
  const Buffer<int32_t> unused(size_);
  std::vector<simd::Candidates> lists(queries.size());
  std::vector<simd::Target> targets(queries.size());
  for (size_t q = 0; q < queries.size(); ++q) {
    lists[q] = {unused.data(), products + q * stride, 0};
    targets[q] = {&queries[q], &lists[q], -INFINITY};
  }
  const Buffer<uint8_t> scratch(simd::ScratchBytes(dim_));
  const simd::Screen screen = {dim_, false, targets.data(), targets.size(),
                               scratch.data()};
  simd::Tile tile = TileFrom(0, size_);
  for (size_t done = 0; done < size_;) {
    const simd::Tile next = TileFrom(done += tile.rows, size_);
    simd::ScreenTile(screen, tile, next);
    tile = next;
  }
}

void Centres::FindNearest(absl::Span<const simd::CodedQuery> queries,
                          uint32_t* nearest) const {
  constexpr size_t kRoom = simd::kMostTileRows;
  const Buffer<int32_t> numbers(queries.size() * kRoom);
  const Buffer<float> cosines(queries.size() * kRoom);
  std::vector<simd::Candidates> lists(queries.size());
  std::vector<simd::Target> targets(queries.size());
  for (size_t q = 0; q < queries.size(); ++q) {
    lists[q] = {&numbers[q * kRoom], &cosines[q * kRoom], 0};
    targets[q] = {&queries[q], &lists[q], -INFINITY};
  }
  const Buffer<uint8_t> scratch(simd::ScratchBytes(dim_));
  const simd::Screen screen = {dim_, true, targets.data(), targets.size(),
                               scratch.data()};
  // The first tile is short, since all of its centres are reported.
  simd::Tile tile = TileFrom(0, kBlockRows);
  for (size_t done = 0; done < size_;) {
    done += tile.rows;
    const simd::Tile next = TileFrom(done, 3 * done);
    simd::ScreenTile(screen, tile, next);
    tile = next;
    for (size_t q = 0; q < queries.size(); ++q) {
      simd::Candidates& list = lists[q];
      if (list.count == 0) continue;
      const float* best =
          std::max_element(list.bounds, list.bounds + list.count);
      if (*best > targets[q].threshold) {
        targets[q].threshold = *best;
        nearest[q] = list.rows[best - list.bounds];
      }
      list.count = 0;
    }
  }
}

std::vector<uint32_t> Centres::Nearest(const Instant& rows,
                                       absl::Span<const RowId> list,
                                       const Threads& threads) const {
  constexpr size_t kAtOnce = 48, kAhead = 4;
  std::vector<uint32_t> nearest(list.size());
  if (size_ < 2) return nearest;
  threads.For(list.size(), kAtOnce, [&](size_t begin, size_t end) {
    const Instant::Reader reader(rows, list.subspan(begin, end - begin));
    const Buffer<float> direction(dim_);
    std::vector<simd::CodedQuery> queries;
    queries.reserve(end - begin);
    for (size_t i = begin; i < end; ++i) {
      if (i + kAhead < end) reader.Prefetch(list[i + kAhead]);
      ScaleRow(reader.Row(list[i]), dim_, {true}, direction.data());
      queries.push_back(EncodeForCentres(direction.data(), dim_));
    }
    FindNearest(queries, &nearest[begin]);
  });
  return nearest;
}

double WriteMeanDirection(const Instant& rows, absl::Span<const RowId> list,
                          float* mean) {
  constexpr size_t kAhead = 8;
  const size_t dim = rows.dim();
  const Instant::Reader reader(rows, list);
  double largest = 0;
  std::vector<double> sum(dim);
  for (size_t i = 0; i < list.size(); ++i) {
    if (i + kAhead < list.size()) reader.Prefetch(list[i + kAhead]);
    const float* row = reader.Row(list[i]);
    const double norm = simd::Norm(row, dim);
    const double weight = norm == 0 ? 0 : 1 / (norm * list.size());
    for (size_t d = 0; d < dim; ++d) sum[d] += weight * row[d];
    largest = std::max(largest, norm);
  }
  std::copy(sum.begin(), sum.end(), mean);
  return largest;
}

Centres FindCentres(const Instant& rows, absl::Span<const RowId> list,
                    size_t count, const Threads& threads) {
  constexpr size_t kSampleEach = 40, kRounds = 5;
  // One from each stretch of the list, so that none comes twice.
  Random random(list.size());
  const auto choose = [&](absl::Span<const RowId> from, size_t wanted) {
    std::vector<RowId> chosen(std::min(wanted, from.size()));
    for (size_t i = 0; i < chosen.size(); ++i) {
      const size_t begin = i * from.size() / chosen.size();
      const size_t end = (i + 1) * from.size() / chosen.size();
      chosen[i] = from[begin + random.Bits() % (end - begin)];
    }
    return chosen;
  };
  const std::vector<RowId> sample = choose(list, kSampleEach * count);
  std::vector<std::vector<RowId>> groups;
  for (RowId row : choose(sample, count)) groups.push_back({row});

  Centres centres(rows.dim());
  for (size_t round = 0;; ++round) {
    centres.Resize(groups.size());
    threads.For(groups.size(), kBlockRows, [&](size_t begin, size_t end) {
      const Buffer<float> mean(rows.dim());
      for (size_t c = begin; c < end; ++c) {
        WriteMeanDirection(rows, groups[c], mean.data());
        centres.Set(c, mean.data());
        groups[c].clear();
      }
    });
    if (round == kRounds) return centres;
    const std::vector<uint32_t> nearest =
        centres.Nearest(rows, sample, threads);
    for (size_t i = 0; i < sample.size(); ++i)
      groups[nearest[i]].push_back(sample[i]);
    // A small group costs more to keep than it saves.
    const size_t least =
        round + 1 < kRounds ? 1 : CeilDiv(sample.size(), 6 * count);
    groups.erase(
        std::remove_if(groups.begin(), groups.end(),
                       [&](const auto& g) { return g.size() < least; }),
        groups.end());
  }
}

}  // namespace carls
