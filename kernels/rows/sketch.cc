#include "kernels/rows/sketch.h"

namespace carls {
namespace {

constexpr size_t kCountersPerKey = 4;

// One in each quarter of the line.
size_t CounterOf(uint64_t fingerprint, size_t which) {
  return 8 * which + (fingerprint >> (32 + 3 * which) & 7);
}

template <class Line>
size_t CountInUse(const Line& line) {
  return line.size() - std::count(line.begin(), line.end(), 0);
}

template <class Line>
Line Merged(Line line, const Line& other) {
  for (size_t i = 0; i < line.size(); ++i)
    line[i] = std::max(line[i], other[i]);
  return line;
}

}  // namespace

const Sketch::Line& Sketch::At(RowId number) const {
  static constexpr Line kUnused = {};
  if (dense_.data()) return static_cast<const Line*>(dense_.data())[number];
  const auto found = sparse_.find(number);
  return found == sparse_.end() ? kUnused : found->second;
}

void Sketch::Set(RowId number, const Line& line) {
  Line& own = dense_.data() ? static_cast<Line*>(dense_.data())[number]
                            : sparse_.at(number);
  const size_t before = CountInUse(own), after = CountInUse(own = line);
  counters_in_use_ += after - before;
  lines_in_use_ += (after > 0) - (before > 0);
}

void Sketch::Open(absl::Span<const RowId> numbers) {
  for (size_t i = 0; i < numbers.size() && !dense_.data(); ++i) {
    sparse_.try_emplace(numbers[i]);
    // Before the map next doubles, to as much as all lines take.
    if (2 * kSparseCost * sparse_.size() < line_count_) continue;
    if (!Succeeds([&] { CheckGrowth(line_count_ * sizeof(Line), ""); }))
      throw std::bad_alloc();
    dense_ = Pages(line_count_ * sizeof(Line), 0);
    for (const auto& [number, line] : sparse_)
      static_cast<Line*>(dense_.data())[number] = line;
    sparse_ = absl::flat_hash_map<RowId, Line>();
  }
}

void Sketch::Close(absl::Span<const RowId> numbers) {
  for (size_t i = 0; i < numbers.size() && !sparse_.empty(); ++i) {
    if (At(numbers[i]) == Line{}) sparse_.erase(numbers[i]);
  }
}

int64_t Sketch::Estimate(uint64_t fingerprint) const {
  const Line& line = At(LineOf(fingerprint));
  int64_t least = kMaxMinCount;
  for (size_t i = 0; i < kCountersPerKey; ++i)
    least = std::min<int64_t>(least, line[CounterOf(fingerprint, i)]);
  return least;
}

void Sketch::Add(uint64_t fingerprint, int64_t amount) {
  Line line = At(LineOf(fingerprint));
  for (size_t i = 0; i < kCountersPerKey; ++i) {
    uint16_t& counter = line[CounterOf(fingerprint, i)];
    counter = std::clamp<int64_t>(counter + amount, 0, kMaxMinCount);
  }
  Set(LineOf(fingerprint), line);
}

bool Sketch::ForgetIfCrowded() {
  const bool crowded = counters_in_use_ > line_count_ * Line().size() / 4;
  if (crowded) Scale(0.5);
  return crowded;
}

void Sketch::Scale(double factor) {
  const auto scale = [&](RowId number) {
    Line line = At(number);
    if (line == Line{}) return;
    for (uint16_t& counter : line)
      counter = std::min(ScaledCount(counter, factor), kMaxMinCount);
    Set(number, line);
  };
  for (size_t number = 0; dense_.data() && number < line_count_; ++number)
    scale(number);
  absl::erase_if(sparse_, [&](const auto& entry) {
    scale(entry.first);
    return entry.second == Line{};
  });
}

std::string Sketch::Pack() const {
  std::vector<RowId> numbers;
  const auto list = [&](RowId number) {
    if (At(number) != Line{}) numbers.push_back(number);
  };
  for (const auto& [number, line] : sparse_) list(number);
  std::sort(numbers.begin(), numbers.end());
  for (size_t number = 0; dense_.data() && number < line_count_; ++number)
    list(number);
  return Pack(numbers);
}

std::string Sketch::Pack(absl::Span<const RowId> numbers) const {
  std::string bytes;
  bytes.reserve(numbers.size() * (sizeof(RowId) + sizeof(Line)));
  for (const RowId& number : numbers)
    bytes.append(BytesOf(&number)).append(BytesOf(&At(number)));
  return bytes;
}

void Sketch::Copy(const Sketch& source, absl::Span<const RowId> numbers,
                  bool merge) {
  for (RowId number : numbers)
    Set(number,
        merge ? Merged(At(number), source.At(number)) : source.At(number));
  Close(numbers);
}

bool Sketch::Unpack(absl::string_view bytes, size_t line_count,
                    std::vector<RowId>& numbers) {
  uint32_t number;
  Line saved;
  constexpr size_t kEntry = sizeof(number) + sizeof(saved);
  for (size_t least = 0; bytes.size() >= kEntry;
       bytes.remove_prefix(kEntry), least = number + size_t{1}) {
    std::memcpy(&number, bytes.data(), sizeof(number));
    std::memcpy(&saved, bytes.data() + sizeof(number), sizeof(saved));
    if (number < least || number >= line_count) return false;
    // All lines that the saved one's keys may have here.
    for (size_t own = LineOf(number); own < line_count_; own += line_count) {
      Open({&numbers.emplace_back(own), 1});
      Set(own, Merged(At(own), saved));
    }
  }
  return bytes.empty();
}

}  // namespace carls
