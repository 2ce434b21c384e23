#ifndef CARLS_KERNELS_ROWS_SKETCH_H_
#define CARLS_KERNELS_ROWS_SKETCH_H_

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "kernels/base/memory.h"
#include "kernels/model/keys.h"

namespace carls {

// Counts keys that have no row yet, in a fixed amount of memory: a count-min
// sketch that has a key's counters in one cache line. Saved tables depend on
// where they are. Not synchronised.
class Sketch {
 public:
  static constexpr size_t kBytes = 32 << 20;
  static constexpr size_t kLines = kBytes / 64;

  static RowId LineOf(uint64_t fingerprint) { return fingerprint % kLines; }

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
  // Takes these lines from `source`.
  void Copy(const Sketch& source, absl::Span<const RowId> numbers);
  // Each counter becomes at least that of `bytes`, so that several sketches can
  // be merged. False if Pack cannot have made `bytes`. It appends the lines'
  // numbers to `numbers`.
  bool Unpack(absl::string_view bytes, std::vector<RowId>& numbers);

 private:
  using Line = std::array<uint16_t, 32>;
  static_assert(kLines * sizeof(Line) == kBytes);
  static constexpr size_t kCountersPerKey = 4;

  Line* lines() const { return static_cast<Line*>(pages_.data()); }
  uint16_t& Counter(uint64_t fingerprint, size_t which) const;

  // Small pages, so that few keys take little memory.
  Pages pages_{kBytes, kBytes};
  size_t counters_in_use_ = 0;
};

}  // namespace carls

#endif  // CARLS_KERNELS_ROWS_SKETCH_H_
