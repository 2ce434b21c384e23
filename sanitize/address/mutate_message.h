#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "sanitize/common/dice.h"
#include "sanitize/common/memory_transport.h"

namespace carls::sanitize {

// Changes one field of a serialized message, at any depth, set or not. Bytes
// that do not parse are changed as bytes.
void MutateMessage(absl::string_view type, std::string& bytes, Dice& dice);

// A few changes to one side of a call: mostly to fields, and else to the raw
// bytes or to the order of the messages.
void MutateStream(absl::string_view type, Messages& messages, Dice& dice);

}  // namespace carls::sanitize
