#pragma once

#include <string>

#include "sanitize/common/dice.h"

namespace carls::sanitize {

// Changes the records of a whole file, and gives them good checksums again.
std::string MutateRecords(const std::string& file, Dice& dice);

// The same for records of any layout.
std::string MutateRecordBytes(const std::string& file, Dice& dice);

}  // namespace carls::sanitize
