#pragma once

#include <array>

#include "absl/container/flat_hash_map.h"
#include "kernels/model/options.h"

namespace carls {

// Counts keys that have no row yet, in a limited amount of memory: a count-min
// sketch that has a key's counters in one cache line. Saved tables depend on
// where they are. While few lines are in use, it keeps only those. Not
// synchronised.
class Sketch {
  using Line = std::array<uint16_t, 32>;

 public:
  static size_t LinesOf(int64_t bytes) { return bytes / sizeof(Line); }

  // Without a min_count it has no lines.
  explicit Sketch(const TableOptions& options)
      : line_count_(options.min_count > 1 ? LinesOf(options.sketch_bytes) : 0) {
  }

  size_t line_count() const { return line_count_; }
  RowId LineOf(uint64_t fingerprint) const {
    return fingerprint & (line_count_ - 1);
  }
  // About the memory in use, with the lines that a step is about to use.
  int64_t bytes() const {
    return std::min(line_count_, kSparseCost * (lines_in_use_ + expected_)) *
           sizeof(Line);
  }
  void set_expected_lines(size_t lines) { expected_ = lines; }

  // Makes room for these lines, so that Add and Copy cannot fail on them.
  void Open(absl::Span<const RowId> numbers);
  // Gives up the room of those that are all zero.
  void Close(absl::Span<const RowId> numbers);

  // Never below the count since the sketch last forgot, and seldom above it.
  int64_t Estimate(uint64_t fingerprint) const;
  // `amount` may be negative. Counters stay between 0 and kMaxMinCount.
  void Add(uint64_t fingerprint, int64_t amount);
  // Halves all counts once so many counters are in use that keys would collide.
  // Returns whether it did.
  bool ForgetIfCrowded();
  // As ScaledCount does.
  void Scale(double factor);

  // The lines that are not all zero, each after its number.
  std::string Pack() const;
  // These lines, whatever they hold.
  std::string Pack(absl::Span<const RowId> numbers) const;
  // Takes these lines from `source`, which is as large. With `merge`, no
  // counter falls.
  void Copy(const Sketch& source, absl::Span<const RowId> numbers, bool merge);
  // Each key's count becomes at least that in `bytes`, so that several sketches
  // can be merged. They come from a sketch of `line_count` lines. False if Pack
  // cannot have made them. It appends the numbers of its own lines to
  // `numbers`.
  bool Unpack(absl::string_view bytes, size_t line_count,
              std::vector<RowId>& numbers);

 private:
  // A line in the map takes about this many times its size.
  static constexpr size_t kSparseCost = 2;

  const Line& At(RowId number) const;
  // The line is open.
  void Set(RowId number, const Line& line);

  const size_t line_count_;
  // The lines are in one of these two.
  absl::flat_hash_map<RowId, Line> sparse_;
  Pages dense_;
  size_t lines_in_use_ = 0, expected_ = 0;
  size_t counters_in_use_ = 0;
};

}  // namespace carls
