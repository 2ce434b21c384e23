#pragma once

#include <cstddef>
#include <cstdint>

namespace carls::simd {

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

}  // namespace carls::simd
