// Rules rows out of a search without scoring them exactly. Unless a screen is
// told to be less sure, a row that it does not report scores below the query's
// threshold.
//
// Rows and queries are rounded to bytes, x = x' + e and q = q' + f. By
// Cauchy-Schwarz, q · x <= q' · x' + |q'| |e| + |f| |x|.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/simd/codes.h"

namespace carls::simd {

inline constexpr size_t kMostTileBlocks = 16;
inline constexpr size_t kMostTileRows = kMostTileBlocks * kBlockRows;
inline constexpr size_t kMostReports = kMostTileRows / 64;

// The rows of a tile, which stays in the first-level cache while all queries
// pass over it. Long rows make do with the second.
inline size_t TileRows(size_t dim) {
  constexpr size_t kTileBytes = 24 << 10;
  return 4 * kBlockRows *
         std::clamp<size_t>(kTileBytes / (4 * BlockBytes(dim)), 1,
                            kMostTileBlocks / 4);
}

// The room that a screen needs to put a tile's codes together.
inline size_t ScratchBytes(size_t dim) {
  return TileRows(dim) * 4 * CodeGroups(dim);
}

// Blocks that may lie anywhere. All but the last are full.
struct Tile {
  int32_t id(size_t row) const {
    return blocks[row / kBlockRows].header().ids[row % kBlockRows];
  }

  size_t rows = 0;
  Block blocks[kMostTileBlocks];
};

// The rows that may reach a query's threshold, with a bound on each one's
// score. A screen appends to them, and needs room for all of its rows.
struct Candidates {
  int32_t* rows;
  float* bounds;
  size_t count;
};

// Writes the rows whose bound is at least `least`, and returns their number.
extern size_t (*ListFrom)(const Candidates& candidates, float least,
                          int32_t* rows);
// Keeps the rows whose bound is at least `low` and below `high`.
extern void (*KeepBetween)(Candidates& candidates, float low, float high);

// A query that a tile is screened for. The bound on a row's score is
// unit · (product + margin), or as a cosine
// (product + shift) · cosine factor + margin. In a biased screen, the margin
// also has bias_weight · bias.
struct Target {
  const CodedQuery* query;
  Candidates* candidates;
  float threshold;
  float margin = 0;
  float shift = 0;
  float bias_weight = 0;
};

struct Screen {
  size_t dim;
  bool cosine;
  const Target* targets;
  size_t target_count;
  uint8_t* scratch;
  // A power of two. It is 1 for cosines.
  double unit = 1;
  // Whether any target has a shift or a bias_weight.
  bool shifted = false;
  // Whether to read the coarse codes alone, which lets more rows pass.
  bool coarse = false;
  // The share of the largest possible rounding error that the bounds allow for.
  float sureness = 1;
  // Unless it is null, it gets the number of each target that is given rows, up
  // to kMostReports times.
  uint32_t* reached = nullptr;
  // Whether to add the biases, a line of which follows a block's coarse codes.
  bool biased = false;
};

// Appends the ids and bounds of the rows that reach each target's threshold to
// its candidates, in order. Fetches `next` meanwhile. Returns how many numbers
// it has put in `reached`.
extern size_t (*ScreenTile)(const Screen& screen, const Tile& tile,
                            const Tile& next);

}  // namespace carls::simd
