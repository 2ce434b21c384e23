#ifndef CARLS_KERNELS_ROWS_ROW_STORAGE_H_
#define CARLS_KERNELS_ROWS_ROW_STORAGE_H_

#include <algorithm>
#include <vector>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "kernels/base/chunked_array.h"
#include "kernels/model/keys.h"
#include "kernels/simd/optimizers.h"
#include "kernels/simd/prefetch.h"

namespace carls {

// The values and the optimizer state of numbered rows. It alone knows their
// stored type and their layout: all that goes in or out is float32. Not
// synchronised.
class RowStorage {
 public:
  // They lie apart, so that a scan reads values alone.
  enum Part { kValues, kState };

  // Lends rows' values to one thread, without a copy if they are stored as
  // float32. They are good while it lives, so make one for each tile of work.
  class Reader {
   public:
    explicit Reader(const RowStorage& storage)
        : values_(storage.parts_[kValues]) {}

    const float* Row(RowId row) const { return values_[row]; }
    // Consecutive rows from `first` on: at least one, and at most `count`,
    // which becomes their number.
    const float* Run(RowId first, size_t& count) const {
      count = std::min(count, values_.RunFrom(first));
      return values_[first];
    }

   private:
    const ChunkedArray<float>& values_;
  };

  RowStorage(size_t dim, size_t state_floats)
      : parts_{ChunkedArray<float>(dim), ChunkedArray<float>(state_floats)} {}

  // The floats that a row has of this part.
  size_t width(Part part) const { return parts_[part].width(); }

  void Prefetch(RowId row) const {
    simd::PrefetchRow(parts_[kValues][row], width(kValues));
  }
  void Read(Part part, RowId row, float* to) const {
    std::copy_n(parts_[part][row], width(part), to);
  }
  // Replaces the part's floats from the `first` on.
  void Write(Part part, RowId row, absl::Span<const float> from,
             size_t first = 0) {
    std::copy(from.begin(), from.end(), parts_[part][row] + first);
  }
  void FillState(RowId row, float value) {
    std::fill_n(parts_[kState][row], width(kState), value);
  }
  double Norm(RowId row) const;

  // How many rows lie in one piece from this one on.
  size_t RunFrom(RowId row) const { return parts_[kValues].RunFrom(row); }
  // Rows [begin, end) as a save holds them, in as few pieces as they lie in.
  std::vector<absl::Span<char>> MutableBytes(Part part, RowId begin, RowId end);

  // An update of this row with no terms yet. Only the methods below follow its
  // pointers.
  simd::RowUpdate UpdateOf(RowId row) {
    return {parts_[kValues][row], parts_[kState][row]};
  }
  void Descend(const simd::Descent& descent,
               absl::Span<const simd::RowUpdate> updates) {
    simd::UpdateRows(descent, updates.data(), updates.size(), width(kValues));
  }
  void ReadValues(const simd::RowUpdate& update, float* to) const {
    std::copy_n(update.values, width(kValues), to);
  }
  // Writes what Descend would make of one row, and leaves the row as it is.
  void Preview(const simd::Descent& descent, simd::RowUpdate update,
               float* values, float* state) const;

  // New rows hold anything.
  void Reserve(size_t rows);
  // `source` has the same widths, and may be this.
  void Copy(const RowStorage& source, RowId from, RowId to);
  // As ChunkedArray's.
  void Trim(size_t rows);
  void ShrinkTo(size_t rows);

 private:
  ChunkedArray<float> parts_[2];
};

}  // namespace carls

#endif  // CARLS_KERNELS_ROWS_ROW_STORAGE_H_
