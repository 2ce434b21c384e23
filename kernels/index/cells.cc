#include "kernels/index/cells.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/base/memory.h"
#include "kernels/simd/prefetch.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

using simd::kBlockRows;

// That of rows of zeros, which is below any other.
constexpr int kZeroLevel = -1000;
constexpr double kBandOverlap = 1.04;
// Rows are inserted so many floats at a time, which are read twice.
constexpr size_t kSliceFloats = 1 << 21;

// A row's place, and its share of its block's, its cell's and their centres.
constexpr int64_t kPlacingBytes = 6;

// How often the norm doubles across a band, and where level 0 starts.
double DoublingsOf(const Frame& frame) { return frame.wide_bands ? 12 : 0.25; }
double OriginOf(const Frame& frame) { return frame.wide_bands ? -6 : 0; }

double LogNormAt(double level, const Frame& frame) {
  return OriginOf(frame) + level * DoublingsOf(frame);
}

// A level spans half a unit of bias, and more where biases are large. Narrow
// bands of norm take fewer levels, as each band costs a search some time.
double BiasLevelOf(float bias, const Frame& frame) {
  return frame.bias_bands * (frame.wide_bands ? 16 : 5) * std::asinh(bias / 8);
}

// Grows by an eighth, since what search keeps has little room to spare.
template <class T>
void PushBack(std::vector<T>& list, T value) {
  if (list.size() == list.capacity())
    list.reserve(list.size() + list.size() / 8 + 4);
  list.push_back(value);
}

PagedArray CodesFor(const Instant& rows) {
  const size_t fine = simd::FineBytes(rows.dim());
  const size_t coarse =
      simd::CoarseBytes(rows.dim()) + rows.has_bias() * simd::kLineBytes;
  return {coarse, fine,
          rows.disk() ? std::make_shared<Backing>(
                            rows.disk()->shared_from_this(), coarse + fine)
                      : nullptr};
}

}  // namespace

Band::Band(Level level, size_t dim, const Frame& frame)
    : level(level),
      unit(level.first == kZeroLevel
               ? 1
               : std::exp2(std::floor(LogNormAt(level.first + 0.5, frame)))),
      least(level.first == kZeroLevel
                ? 0
                : std::exp2(LogNormAt(level.first, frame)) / kBandOverlap),
      most(least * std::exp2(DoublingsOf(frame)) * kBandOverlap * kBandOverlap),
      centred(!frame.centre.empty() && 2 * most > frame.centre_norm),
      centres(dim) {}

Band::Level Band::LevelOf(double norm, float bias, const Frame& frame) {
  return {norm == 0 ? kZeroLevel
                    : std::floor((std::log2(norm) - OriginOf(frame)) /
                                 DoublingsOf(frame)),
          std::round(BiasLevelOf(bias, frame))};
}

bool Band::Holds(double norm, float bias, const Frame& frame) const {
  return norm >= least && norm <= most &&
         std::abs(BiasLevelOf(bias, frame) - level.second) < 0.625;
}

void Band::Cover(const Cell& cell, double norm, float bias) {
  top_bias = std::max(top_bias, bias);
  float& own = reaches[cell.number];
  own = std::max<float>(own, norm / unit);
}

Cells::Cells(const Instant& rows, Frame frame, bool follow)
    : rows_(&rows),
      dim_(rows.dim()),
      has_bias_(rows.has_bias()),
      frame_(std::move(frame)),
      follow_(follow),
      codes_(CodesFor(rows)),
      share_(rows.disk() && follow ? rows.disk()->budget() : nullptr) {}

float Cells::BiasIn(const float* row) const {
  if (!has_bias_) return 0;
  return std::clamp<double>(row[dim_] + 0x1p-20 * std::abs(row[dim_]), -1e18,
                            FLT_MAX);
}

size_t Cells::bytes() const {
  size_t total =
      owners_.size() * (codes_.in_memory(0).width() +
                        codes_.in_memory(1).width() + sizeof(uint32_t)) +
      owners_.capacity() * sizeof(Cell*);
  for (const auto& [level, band] : bands_) {
    total += sizeof(Band) + band.size * sizeof(Place) + band.centres.bytes() +
             band.cells.capacity() * (sizeof(Cell*) + 2 * sizeof(float)) +
             band.cells.size() * sizeof(Cell);
  }
  return total;
}

void Cells::CutTile(const Cell& cell, size_t first, size_t most,
                    simd::Tile& tile) const {
  const size_t rows = tile.rows = std::min(most, cell.size - first);
  const int32_t* const numbers = cell.blocks.data() + first / kBlockRows;
  for (size_t b = 0; b * kBlockRows < rows; ++b)
    tile.blocks[b] = BlockAt(numbers[b]);
}

simd::Tile Cells::TileEndingWith(RowId row) const {
  return {*places_[row] % kBlockRows + 1, {BlockOf(*places_[row])}};
}

std::vector<RowId> Cells::RowsOf(const Cell& cell) const {
  std::vector<RowId> list(cell.size);
  constexpr size_t kAtOnce = 256 * kBlockRows;
  for (size_t first = 0; first < cell.size; first += kAtOnce) {
    const auto pin = Pin(BlocksOf(cell, first, kAtOnce), Access::kScan);
    for (size_t i = first; i < std::min(list.size(), first + kAtOnce); ++i)
      list[i] = RowAt(PlaceIn(cell, i));
  }
  return list;
}

Cells::Place Cells::Append(Cell& cell, RowId row) {
  if (cell.size % kBlockRows == 0) {
    if (free_blocks_.empty()) {
      const auto pin = Pin({});
      codes_.Reserve(owners_.size() + 1);
      free_blocks_.push_back(owners_.size());
      PushBack(owners_, &cell);
    }
    PushBack(cell.blocks, free_blocks_.back());
    owners_[free_blocks_.back()] = &cell;
    free_blocks_.pop_back();
  }
  ++cell.wear;
  ++cell.band->size;
  const Place place = PlaceIn(cell, cell.size++);
  if (follow_) *places_[row] = place;
  return place;
}

void Cells::Erase(RowId row) {
  Cell& cell = CellOf(row);
  const Place place = *places_[row], last = PlaceIn(cell, --cell.size);
  const auto pin = Pin({BlockWith(row), cell.blocks.back()}, Access::kWrite);
  ++cell.wear;
  --cell.band->size;
  simd::CopyRow(BlockOf(last), last % kBlockRows, dim_, BlockOf(place),
                place % kBlockRows);
  if (has_bias_) BiasAt(place) = BiasAt(last);
  *places_[RowAt(place)] = place;
  if (cell.size % kBlockRows > 0) return;
  free_blocks_.push_back(cell.blocks.back());
  cell.blocks.pop_back();
}

std::vector<RowId> Cells::Empty(Cell& cell) {
  std::vector<RowId> list = RowsOf(cell);
  // Backwards, so that they are used again in their order.
  free_blocks_.insert(free_blocks_.end(), cell.blocks.rbegin(),
                      cell.blocks.rend());
  cell.blocks = std::vector<int32_t>();
  cell.band->size -= std::exchange(cell.size, 0);
  cell.band->reaches[cell.number] = 0;
  return list;
}

void Cells::Encode(const Band& band, const float* row, double norm, Place place,
                   float* scratch) {
  if (has_bias_) BiasAt(place) = BiasIn(row);
  const double per_unit = 1 / band.unit;
  if (band.centred) {
    for (size_t d = 0; d < dim_; ++d)
      scratch[d] = (double{row[d]} - frame_.centre[d]) * per_unit;
  } else {
    simd::WideScale(row, per_unit, dim_, scratch);
  }
  for (size_t d = 0; d < frame_.stretch.size(); ++d)
    scratch[d] /= frame_.stretch[d];
  simd::EncodeRow(scratch, dim_, norm == 0 ? 0 : band.unit / norm,
                  place % kBlockRows, BlockOf(place));
}

void Cells::Add(Band& band, absl::Span<const RowId> list,
                absl::Span<const uint32_t> numbers, const Threads& threads) {
  constexpr size_t kAhead = 4;
  share_.Resize(kPlacingBytes * rows_->size());
  if (follow_) places_.Reserve(rows_->size());
  // Cell by cell, so that each one's blocks lie together.
  std::vector<std::pair<uint32_t, RowId>> sorted(list.size());
  for (size_t i = 0; i < list.size(); ++i) sorted[i] = {numbers[i], list[i]};
  if (!std::is_sorted(numbers.begin(), numbers.end()))
    std::sort(sorted.begin(), sorted.end());
  std::vector<Place> places(list.size());
  for (size_t i = 0; i < list.size(); ++i)
    places[i] = Append(*band.cells[sorted[i].first], sorted[i].second);

  std::vector<double> norms(list.size());
  std::vector<float> biases(list.size());
  threads.For(list.size(), Grain(4 * dim_), [&](size_t begin, size_t end) {
    std::vector<RowId> blocks, rows;
    for (size_t i = begin; is_paged() && i < end; ++i) {
      blocks.push_back(places[i] / kBlockRows);
      rows.push_back(sorted[i].second);
    }
    const auto pin = Pin(blocks, Access::kWrite);
    const Instant::Reader reader(*rows_, rows);
    const Buffer<float> scratch(dim_);
    for (size_t i = begin; i < end; ++i) {
      if (i + kAhead < end) reader.Prefetch(sorted[i + kAhead].second);
      const float* row = reader.Row(RowAt(places[i]) = sorted[i].second);
      Encode(band, row, norms[i] = simd::Norm(row, dim_), places[i],
             scratch.data());
      biases[i] = BiasIn(row);
    }
  });
  for (size_t i = 0; i < list.size(); ++i)
    band.Cover(*band.cells[sorted[i].first], norms[i], biases[i]);
}

void Cells::Insert(absl::Span<const RowId> list, const Threads& threads) {
  constexpr size_t kAhead = 4;
  for (size_t first = 0; first < list.size(); first += kSliceFloats / dim_) {
    const auto slice = list.subspan(first, kSliceFloats / dim_);
    std::vector<Band::Level> levels(slice.size());
    threads.For(slice.size(), Grain(dim_), [&](size_t begin, size_t end) {
      const Instant::Reader reader(*rows_, slice.subspan(begin, end - begin));
      for (size_t i = begin; i < end; ++i) {
        if (i + kAhead < end) reader.Prefetch(slice[i + kAhead]);
        const float* row = reader.Row(slice[i]);
        levels[i] = Band::LevelOf(simd::Norm(row, dim_), BiasIn(row), frame_);
      }
    });
    std::map<Band::Level, std::vector<RowId>> by_level;
    for (size_t i = 0; i < slice.size(); ++i)
      by_level[levels[i]].push_back(slice[i]);
    for (const auto& [level, own] : by_level) {
      Band& band = bands_.try_emplace(level, level, dim_, frame_).first->second;
      if (band.cells.empty()) AddCell(band);
      Add(band, own, band.centres.Nearest(*rows_, own, threads), threads);
    }
  }
}

std::vector<Cells::Rewritten> Cells::Rewrite(absl::Span<const RowId> list,
                                             const Threads& threads) {
  constexpr size_t kAhead = 2;
  std::vector<Rewritten> results(list.size());
  threads.For(list.size(), Grain(4 * dim_), [&](size_t begin, size_t end) {
    std::vector<RowId> blocks;
    for (size_t i = begin; is_paged() && i < end; ++i)
      blocks.push_back(BlockWith(list[i]));
    const auto pin = Pin(blocks, Access::kWrite);
    const Instant::Reader reader(*rows_, list.subspan(begin, end - begin));
    const Buffer<float> before(4 * simd::CodeGroups(dim_)), after(dim_);
    for (size_t i = begin; i < end; ++i) {
      if (i + 4 * kAhead < end)
        simd::PrefetchLine(places_[list[i + 4 * kAhead]]);
      if (i + kAhead < end) {
        const Place coming = *places_[list[i + kAhead]];
        reader.Prefetch(list[i + kAhead]);
        simd::PrefetchLine(&owners_[coming / kBlockRows]);
        for (int part : {0, 1}) {
          const char* codes = codes_.At(coming / kBlockRows, part);
          for (size_t at = 0; at < codes_.in_memory(part).width();
               at += simd::kCacheLine)
            simd::PrefetchLine(codes + at);
        }
      }
      const Place place = *places_[list[i]];
      const Band& band = *owners_[place / kBlockRows]->band;
      const float* row = reader.Row(list[i]);
      results[i] = {simd::Norm(row, dim_), BiasIn(row), 0};
      if (!band.Holds(results[i].norm, results[i].bias, frame_)) continue;
      const bool divided = band.cells.size() > 1;
      if (divided)
        simd::DecodeRow(BlockOf(place), place % kBlockRows, dim_,
                        before.data());
      Encode(band, row, results[i].norm, place, after.data());
      if (!divided) continue;
      const float* const old = before.data();
      const float squares = simd::Dot(old, old, dim_) *
                            simd::Dot(after.data(), after.data(), dim_);
      const float cosine = simd::Dot(after.data(), old, dim_) /
                           std::max(std::sqrt(squares), 1e-20f);
      results[i].turn = std::sqrt(std::max(2 - 2 * cosine, 0.0f));
    }
  });
  return results;
}

Cell& Cells::AddCell(Band& band) {
  const uint32_t number = band.cells.size();
  band.reaches.push_back(0);
  band.spreads.push_back(0);
  band.centres.Resize(number + 1);
  return *band.cells.emplace_back(std::make_unique<Cell>(Cell{&band, number}));
}

void Cells::DropCell(Cell& cell) {
  Band& band = *cell.band;
  const uint32_t number = cell.number, last = band.cells.size() - 1;
  band.centres.Copy(band.centres, last, number);
  band.centres.Resize(last);
  band.cells[last]->number = number;
  const auto drop = [&](auto& list) {
    std::swap(list[number], list.back());
    list.pop_back();
  };
  drop(band.reaches);
  drop(band.spreads);
  drop(band.cells);
}

void Cells::Tidy() {
  for (auto band = bands_.begin(); band != bands_.end();)
    band = band->second.size == 0 ? bands_.erase(band) : std::next(band);
  if (is_paged()) codes_.pager()->Compact();
  if (free_blocks_.size() <= owners_.size() / 256 + 16) return;
  // The blocks at the end move into the gaps.
  const RowId kept = owners_.size() - free_blocks_.size();
  auto gap = free_blocks_.begin();
  const auto alone = [&](const auto& work) {
    const absl::MutexLockMaybe lock(
        is_paged() ? &codes_.pager()->backing().mutex : nullptr);
    work();
  };
  for (auto& [level, band] : bands_) {
    for (const std::unique_ptr<Cell>& cell : band.cells) {
      for (size_t b = 0; b < cell->blocks.size(); ++b) {
        int32_t& block = cell->blocks[b];
        if (block < kept) continue;
        while (*gap >= kept) ++gap;
        alone([&] { codes_.Move(codes_, block, *gap); });
        owners_[block = *gap++] = cell.get();
        const auto pin = Pin({block});
        for (size_t i = b * kBlockRows;
             i < std::min<size_t>(cell->size, (b + 1) * kBlockRows); ++i)
          *places_[RowAt(PlaceIn(*cell, i))] = PlaceIn(*cell, i);
      }
    }
  }
  free_blocks_ = std::vector<int32_t>();
  owners_.resize(kept);
  owners_.shrink_to_fit();
  alone([&] { codes_.Trim(kept, true); });
  places_.ShrinkTo(rows_->size());
}

}  // namespace carls
