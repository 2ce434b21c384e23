#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "sanitize/common/dice.h"

namespace carls::sanitize {

// Near `old`, near a limit, or far past one.
int64_t MutatedInt(int64_t old, Dice& dice);
float ExtremeFloat(Dice& dice);

// One change. Most keep the length, and take the bytes for an array of numbers.
void MutateBytes(std::string& bytes, Dice& dice);

// Drops, repeats, swaps or adds one of `pieces`.
void MutateOrder(std::vector<std::string>& pieces, Dice& dice);

}  // namespace carls::sanitize
