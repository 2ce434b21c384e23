#include "kernels/rows/sketch.h"

#include <algorithm>
#include <cstring>

#include "kernels/base/limits.h"

namespace carls {
namespace {

template <class Line>
size_t CountInUse(const Line& line) {
  return line.size() - std::count(line.begin(), line.end(), 0);
}

}  // namespace

// One in each quarter of the line.
uint16_t& Sketch::Counter(uint64_t fingerprint, size_t which) const {
  return lines()[LineOf(fingerprint)]
                [8 * which + (fingerprint >> (32 + 3 * which) & 7)];
}

int64_t Sketch::Estimate(uint64_t fingerprint) const {
  int64_t least = kMaxMinCount;
  for (size_t i = 0; i < kCountersPerKey; ++i)
    least = std::min<int64_t>(least, Counter(fingerprint, i));
  return least;
}

void Sketch::Add(uint64_t fingerprint, int64_t amount) {
  for (size_t i = 0; i < kCountersPerKey; ++i) {
    uint16_t& counter = Counter(fingerprint, i);
    counters_in_use_ -= counter != 0;
    counter = std::clamp<int64_t>(counter + amount, 0, kMaxMinCount);
    counters_in_use_ += counter != 0;
  }
}

bool Sketch::ForgetIfCrowded() {
  const bool crowded = counters_in_use_ > kBytes / sizeof(uint16_t) / 4;
  if (crowded) Scale(0.5);
  return crowded;
}

void Sketch::Scale(double factor) {
  counters_in_use_ = 0;
  for (Line* line = lines(); line != lines() + kLines; ++line) {
    if (*line == Line{}) continue;
    for (uint16_t& counter : *line)
      counter = std::min(ScaledCount(counter, factor), kMaxMinCount);
    counters_in_use_ += CountInUse(*line);
  }
}

std::string Sketch::Pack() const {
  std::vector<RowId> numbers;
  for (size_t number = 0; number < kLines; ++number) {
    if (lines()[number] != Line{}) numbers.push_back(number);
  }
  return Pack(numbers);
}

std::string Sketch::Pack(absl::Span<const RowId> numbers) const {
  std::string bytes;
  bytes.reserve(numbers.size() * (sizeof(RowId) + sizeof(Line)));
  for (const RowId& number : numbers)
    bytes.append(BytesOf(&number)).append(BytesOf(&lines()[number]));
  return bytes;
}

void Sketch::Copy(const Sketch& source, absl::Span<const RowId> numbers) {
  for (RowId number : numbers) {
    counters_in_use_ -= CountInUse(lines()[number]);
    counters_in_use_ += CountInUse(lines()[number] = source.lines()[number]);
  }
}

bool Sketch::Unpack(absl::string_view bytes, std::vector<RowId>& numbers) {
  uint32_t number;
  constexpr size_t kEntry = sizeof(number) + sizeof(Line);
  for (size_t least = 0; bytes.size() >= kEntry;
       bytes.remove_prefix(kEntry), least = number + 1) {
    std::memcpy(&number, bytes.data(), sizeof(number));
    if (number < least || number >= kLines) return false;
    numbers.push_back(number);
    Line saved;
    Line& line = lines()[number];
    std::memcpy(&saved, bytes.data() + sizeof(number), sizeof(Line));
    counters_in_use_ -= CountInUse(line);
    for (size_t i = 0; i < line.size(); ++i)
      line[i] = std::max(line[i], saved[i]);
    counters_in_use_ += CountInUse(line);
  }
  return bytes.empty();
}

}  // namespace carls
