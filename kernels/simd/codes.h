// Rows and queries rounded to bytes. Codes serve only the instruction set that
// made them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/container/inlined_vector.h"

namespace carls::simd {

// Coded rows are stored in blocks, interleaved so that each has a vector lane.
inline constexpr size_t kBlockRows = 16;

// Each word of `scales` and `norms` holds the upper halves of two floats. Read
// as one float, it is an upper bound on the first.
struct BlockHeader {
  int32_t ids[kBlockRows];
  // What turns a row's product into a cosine.
  float cosine_factors[kBlockRows];
  // The norm of the coarse codes' error, and what a code's step is worth.
  uint32_t scales[kBlockRows];
  // The row's norm, and that of the whole codes' error.
  uint32_t norms[kBlockRows];
};

// Four codes of each of a block's rows.
inline constexpr size_t kLineBytes = 4 * kBlockRows;

// The upper four bits of each code lie apart from the lower, so that a search
// that waits for memory can read half as much. A line holds the halves of two
// groups of four codes. A last group without a partner is whole, in `coarse`.
struct Block {
  BlockHeader& header() const {
    return *reinterpret_cast<BlockHeader*>(coarse);
  }

  uint8_t* coarse;  // After a header.
  uint8_t* fine;
};

inline size_t CodeGroups(size_t dim) { return (dim + 3) / 4; }
inline size_t FineBytes(size_t dim) { return CodeGroups(dim) / 2 * kLineBytes; }
inline size_t BlockBytes(size_t dim) {
  return sizeof(BlockHeader) + CodeGroups(dim) * kLineBytes;
}
inline size_t CoarseBytes(size_t dim) {
  return BlockBytes(dim) - FineBytes(dim);
}

// Covers float32's rounding of a dot product, relative to the two norms.
inline float RoundingSlack(size_t dim) { return (dim + 32) * 0x1p-23f; }

// Writes a row of values below 1e12 to one of a block's places, all but its id.
extern void (*EncodeRow)(const float* row, size_t dim, float cosine_factor,
                         size_t place, Block block);
// Writes 4 · CodeGroups(dim) floats, which point the way the coded row does.
extern void (*DecodeRow)(Block block, size_t place, size_t dim, float* row);
void CopyRow(Block from, size_t from_place, size_t dim, Block to,
             size_t to_place);

struct CodedQuery {
  absl::InlinedVector<int32_t, 32> codes;  // Four signed bytes each.
  // Where each segment's sum starts, with the rows' whole and coarse codes.
  absl::InlinedVector<int32_t, 2> offsets[2];
  float scale, per_scale;
  // In multiples of the scale. With both at zero, a screen's bounds are
  // estimates.
  float norm;
  float error;
};

// The query's norm must be zero or between 0.5 and 1e12.
extern CodedQuery (*EncodeQuery)(const float* query, size_t dim);

}  // namespace carls::simd
