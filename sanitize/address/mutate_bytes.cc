#include "sanitize/address/mutate_bytes.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "kernels/base/limits.h"

namespace carls::sanitize {
namespace {

// Replaces `count` elements in a row by change(old).
template <class T, class Change>
void ChangeElements(std::string& bytes, size_t count, Dice& dice,
                    Change change) {
  if (bytes.size() < sizeof(T)) return;
  // Sizes tend to come first. After keys, an array is aligned with the end.
  const size_t elements = bytes.size() / sizeof(T);
  size_t at =
      sizeof(T) *
      dice.Below(dice.OneIn(3) ? std::min<size_t>(elements, 8) : elements);
  if (dice.OneIn(4)) at += dice.Below(bytes.size() % sizeof(T) + 1);
  for (; count > 0 && at + sizeof(T) <= bytes.size();
       --count, at += sizeof(T)) {
    T value;
    std::memcpy(&value, &bytes[at], sizeof(T));
    value = change(value);
    std::memcpy(&bytes[at], &value, sizeof(T));
  }
}

}  // namespace

int64_t MutatedInt(int64_t old, Dice& dice) {
  // Unsigned, so that it may wrap.
  const uint64_t nudge = dice.Below(3) - 1;
  switch (dice.Below(4)) {
    case 0:
      return old + nudge;
    case 1:
      return dice.Below(dice.OneIn(2) ? 4 : 300);
    case 2:
      return dice.OneOf<int64_t>(
          {-1, -2, kMaxDim + 1, kMaxKeyBytes + 1, kMaxCount + 1, kMaxRows + 1});
    default:
      return nudge + dice.OneOf<int64_t>({INT32_MIN, INT32_MAX, UINT32_MAX,
                                          kLargestCount, INT64_MAX});
  }
}

float ExtremeFloat(Dice& dice) {
  using Limits = std::numeric_limits<float>;
  const float sign = dice.OneIn(3) ? -1 : 1;
  return sign *
         dice.OneOf({0.0f, 1.0f, 4.0f, 100.0f, 1e10f, 1e19f, 1e30f, 1e-20f,
                     1e-30f, Limits::max(), Limits::min(), Limits::denorm_min(),
                     Limits::infinity(), Limits::quiet_NaN()});
}

void MutateBytes(std::string& bytes, Dice& dice) {
  const auto integer = [&](int64_t old) { return MutatedInt(old, dice); };
  const size_t at = dice.Below(bytes.size());
  const size_t length = dice.OneOf({1, 4, 8, 16});
  const float extreme = ExtremeFloat(dice);
  switch (dice.Below(12)) {
    case 0:
    case 1:
      return ChangeElements<int32_t>(bytes, 1, dice, integer);
    case 2:
    case 3:
      return ChangeElements<int64_t>(bytes, 1, dice, integer);
    case 4:
    case 5:
      return ChangeElements<float>(bytes, dice.OneOf({1, 1, 4, 1000}), dice,
                                   [&](float) { return extreme; });
    case 6:
      return ChangeElements<uint8_t>(bytes, 1, dice, [&](uint8_t old) {
        return old ^ 1 << dice.Below(8);
      });
    case 7: {
      const std::string copy =
          bytes.substr(dice.Below(bytes.size() / length) * length, length);
      bytes.replace(at - at % length, copy.size(), copy);
      return;
    }
    case 8:
      bytes.erase(at, length);
      return;
    case 9:
      bytes.insert(at, bytes.substr(dice.Below(bytes.size()), length));
      return;
    case 10:
      return bytes.resize(dice.OneIn(2) ? 0 : at);
    default:
      for (size_t i = 0; i < length; ++i) bytes.push_back(dice.Bits());
  }
}

void MutateOrder(std::vector<std::string>& pieces, Dice& dice) {
  const auto at = pieces.begin() + dice.Below(pieces.size());
  switch (pieces.empty() ? 0 : dice.Below(4)) {
    case 0:
      pieces.emplace(at);
      return;
    case 1:
      pieces.erase(at);
      return;
    case 2:
      pieces.insert(at, std::string(dice.Among(pieces)));
      return;
    default:
      std::swap(*at, dice.Among(pieces));
  }
}

}  // namespace carls::sanitize
