// Rows and queries rounded to bytes. Codes serve only the instruction set that
// made them.
#ifndef CARLS_KERNELS_SIMD_CODES_H_
#define CARLS_KERNELS_SIMD_CODES_H_

#include <cstddef>
#include <cstdint>
#include <vector>

namespace carls::simd {

// Coded rows are stored in blocks, interleaved so that each has a vector lane.
inline constexpr size_t kBlockRows = 16;

// A block is this, and then its rows' codes in groups of four.
struct BlockHeader {
  int32_t ids[kBlockRows];
  // The upper halves of two floats, both relative to the norm: what a code's
  // step is worth, in the low bits, and the norm of the rounding error.
  uint32_t roundings[kBlockRows];
  float norms[kBlockRows];
  // What turns a row's product into a cosine.
  float cosine_factors[kBlockRows];
};

inline size_t CodeGroups(size_t dim) { return (dim + 3) / 4; }
inline size_t BlockBytes(size_t dim) {
  return sizeof(BlockHeader) + 4 * kBlockRows * CodeGroups(dim);
}
inline BlockHeader& HeaderOf(uint8_t* block) {
  return *reinterpret_cast<BlockHeader*>(block);
}
inline const BlockHeader& HeaderOf(const uint8_t* block) {
  return *reinterpret_cast<const BlockHeader*>(block);
}

// Covers float32's rounding of a dot product, relative to the two norms.
inline float RoundingSlack(size_t dim) { return (dim + 32) * 0x1p-23f; }

// Writes a row of values below 1e12 to one of a block's places, all but its id.
void EncodeRow(const float* row, size_t dim, float cosine_factor, size_t place,
               uint8_t* block);
// Writes 4 · CodeGroups(dim) floats, which point the way the coded row does.
void DecodeRow(const uint8_t* block, size_t place, size_t dim, float* row);
void CopyRow(const uint8_t* from_block, size_t from_place, size_t dim,
             uint8_t* to_block, size_t to_place);

struct CodedQuery {
  std::vector<int32_t> codes;  // Four signed bytes each.
  std::vector<int32_t> offsets;
  float scale;
  // In multiples of the scale. With both at zero, a screen's bounds are
  // estimates.
  float norm;
  float error;
};

// The query's norm must be zero or between 0.5 and 1e12.
CodedQuery EncodeQuery(const float* query, size_t dim);

}  // namespace carls::simd

#endif  // CARLS_KERNELS_SIMD_CODES_H_
