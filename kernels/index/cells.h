#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "absl/types/span.h"
#include "kernels/base/chunked_array.h"
#include "kernels/base/threads.h"
#include "kernels/index/centres.h"
#include "kernels/index/frame.h"
#include "kernels/rows/budget.h"
#include "kernels/rows/instant.h"
#include "kernels/simd/screen.h"

namespace carls {

// Reading a coded row costs about as much as screening it for so many queries.
inline constexpr double kReadingCost = 6;

struct Band;

// Coded rows that a search takes or leaves together.
struct Cell {
  Band* band;
  uint32_t number;  // In the band.
  uint32_t size = 0;
  // How many rows' worth of change its centre has not followed.
  float wear = 0;
  // It would not split at half this size.
  uint32_t stubborn_below = 0;
  std::vector<int32_t> blocks = {};
};

// The rows of about one norm. Under the dot product, a search stops at the
// first band whose rows are too short to win. Without an index it is one cell.
struct Band {
  using Level = std::pair<int, int>;  // Of norms, and of biases.

  Band(Level level, size_t dim, const Frame& frame);

  static Level LevelOf(double norm, float bias, const Frame& frame);
  // A little wider than the levels are, so that a row at the edge stays put.
  bool Holds(double norm, float bias, const Frame& frame) const;
  // Widens what is known of a cell's rows to one more.
  void Cover(const Cell& cell, double norm, float bias);

  const Level level;
  // Rows are coded in multiples of this power of two, which makes them
  // moderate.
  const double unit;
  const double least, most;
  // Whether the frame's centre is taken off. Rows far shorter than it are not
  // near it.
  const bool centred;

  std::vector<std::unique_ptr<Cell>> cells;
  // For each cell: a bound on its rows' norms, in units; the mean of their
  // directions; and the deviation of those along one axis.
  std::vector<float> reaches;
  Centres centres;
  std::vector<float> spreads;
  size_t size = 0;
  float top_bias = -FLT_MAX;  // No row's is higher.
};

// A copy of rows at a byte a value, by bands and cells. Not synchronised.
class Cells {
 public:
  // The longest rows first.
  using Bands = std::map<Band::Level, Band, std::greater<>>;

  // Only cells that `follow` their rows can find, rewrite or erase one.
  Cells(const Instant& rows, Frame frame, bool follow);

  // What it reads from now on. Only changes of the cells need it to be alive.
  void set_rows(const Instant& rows) { rows_ = &rows; }
  const Instant& rows() const { return *rows_; }
  const Frame& frame() const { return frame_; }
  const Bands& bands() const { return bands_; }
  Bands& bands() { return bands_; }
  size_t bytes() const;

  // The codes of a table on disk lie there too. Its tiles are good while a pin
  // of their blocks lives, which is made before any reader of the rows.
  bool is_paged() const { return codes_.pager(); }
  PagedArray::Pin Pin(absl::Span<const RowId> blocks,
                      Access access = Access::kRead) const {
    return {codes_, blocks, access};
  }
  // The blocks of CutTile, and that of TileEndingWith.
  static absl::Span<const RowId> BlocksOf(const Cell& cell, size_t first,
                                          size_t most) {
    return absl::MakeSpan(cell.blocks)
        .subspan(first / simd::kBlockRows, CeilDiv(most, simd::kBlockRows));
  }
  RowId BlockWith(RowId row) const { return *places_[row] / simd::kBlockRows; }

  // Up to `most` rows of a cell, from the `first` on, which starts a block.
  void CutTile(const Cell& cell, size_t first, size_t most,
               simd::Tile& tile) const;
  // The rows of a row's block, up to that one.
  simd::Tile TileEndingWith(RowId row) const;
  std::vector<RowId> RowsOf(const Cell& cell) const;
  Cell& CellOf(RowId row) const { return *owners_[BlockWith(row)]; }

  void PrefetchPlace(RowId row) const { simd::PrefetchLine(places_[row]); }

  // Puts rows that have no place into the nearest cell of their band.
  void Insert(absl::Span<const RowId> list, const Threads& threads);
  // The same, into the band's cells of these numbers.
  void Add(Band& band, absl::Span<const RowId> list,
           absl::Span<const uint32_t> numbers, const Threads& threads);
  void Erase(RowId row);
  // Erases and returns all of a cell's rows.
  std::vector<RowId> Empty(Cell& cell);

  // What became of a row whose values have changed.
  struct Rewritten {
    double norm;
    float bias;
    // About the angle between its old codes and its new, if its band has
    // several cells.
    float turn;
  };
  // Codes rows again where they are, unless their band no longer holds them.
  std::vector<Rewritten> Rewrite(absl::Span<const RowId> list,
                                 const Threads& threads);

  Cell& AddCell(Band& band);
  // The band's last cell takes the number of this one, which is empty.
  void DropCell(Cell& cell);
  // Drops empty bands, and gives memory back if many blocks are unused.
  void Tidy();

 private:
  // A block's number times kBlockRows, and a place in that.
  using Place = uint32_t;

  simd::Block BlockAt(size_t number) const {
    return {reinterpret_cast<uint8_t*>(codes_.At(number, 0)),
            reinterpret_cast<uint8_t*>(codes_.At(number, 1))};
  }
  simd::Block BlockOf(Place place) const {
    return BlockAt(place / simd::kBlockRows);
  }
  RowId& RowAt(Place place) const {
    return BlockOf(place).header().ids[place % simd::kBlockRows];
  }
  float& BiasAt(Place place) const {
    return reinterpret_cast<float*>(
        BlockOf(place).coarse +
        simd::CoarseBytes(dim_))[place % simd::kBlockRows];
  }
  // That of a row from a reader, or 0. It is raised by what a screen may round
  // off, and to where a screen cannot overflow.
  float BiasIn(const float* row) const;
  static Place PlaceIn(const Cell& cell, size_t i) {
    return cell.blocks[i / simd::kBlockRows] * simd::kBlockRows +
           i % simd::kBlockRows;
  }
  Place Append(Cell& cell, RowId row);
  // Leaves what it coded in `scratch`.
  void Encode(const Band& band, const float* row, double norm, Place place,
              float* scratch);

  const Instant* rows_;
  const size_t dim_;
  const bool has_bias_;
  const Frame frame_;
  const bool follow_;
  Bands bands_;
  PagedArray codes_;           // The two parts of each block.
  std::vector<Cell*> owners_;  // Of each block.
  std::vector<int32_t> free_blocks_;
  ChunkedArray<Place> places_;  // Of each row.
  Budget::Share share_;         // For what cannot leave memory, on a disk.
};

}  // namespace carls
