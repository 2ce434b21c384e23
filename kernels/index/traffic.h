#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace carls {

// Notices when queries turn to other topics. A query's topic is any number that
// like queries share.
class Traffic {
 public:
  // Returns true if this one ends a window of queries that is unlike the past.
  bool Shifts(uint32_t topic) {
    ++counts_[topic % kTopics];
    if (++seen_ < kWindow) return false;
    // The squared distance of the two distributions, less what chance adds.
    float distance = -1.0f / kWindow, narrowness = 0;
    for (size_t t = 0; t < kTopics; ++t) {
      const float change = 1.0f * counts_[t] / kWindow - past_[t];
      distance += change * change;
      narrowness += past_[t] * past_[t];
    }
    const bool shifts =
        windows_ > 0 &&
        distance > 0.005f + narrowness / 8 + 1.0f / kWindow / windows_;
    windows_ = shifts ? 1 : windows_ + (windows_ < kMostWindows);
    for (size_t t = 0; t < kTopics; ++t)
      past_[t] += (1.0f * counts_[t] / kWindow - past_[t]) / windows_;
    counts_ = {};
    seen_ = 0;
    return shifts;
  }

 private:
  static constexpr size_t kTopics = 256;
  static constexpr int kWindow = 256, kMostWindows = 32;

  std::array<uint16_t, kTopics> counts_ = {};
  int seen_ = 0;
  // Each topic's share of so many earlier windows.
  std::array<float, kTopics> past_ = {};
  int windows_ = 0;
};

}  // namespace carls
