// Scores every row for a few inputs, a tile at a time.
#pragma once

#include "kernels/model/positives.h"
#include "kernels/rows/instant.h"
#include "kernels/simd/activations.h"
#include "kernels/simd/matrix.h"

namespace carls {

// A row that one input leaves out, and that input's column.
using Hole = std::pair<RowId, size_t>;

// Copies the inputs of these examples to `columns`, and returns their holes,
// sorted. `places` has the row, or kNoRow, of each of positives.keys.
std::vector<Hole> GatherExamples(absl::Span<const int32_t> examples,
                                 const Positives& positives,
                                 absl::Span<const RowId> places,
                                 const float* inputs, size_t dim,
                                 float* columns);

// The table is cut into parts by its size alone, so that results do not depend
// on threads.
size_t PartCount(const Instant& rows);

// Gets the scores of `count` rows from `first` on, row-major with a column for
// each input. A part's tiles come in order, on one thread.
using VisitScores = absl::FunctionRef<void(size_t part, RowId first,
                                           size_t count, const float* scores)>;

// Σ exp(score) over all rows, for each column of `inputs`. `holes` are sorted,
// and score kVoidScore. With `unit_rows`, rows are first scaled to norm 1.
std::vector<simd::ExpSum> ScanScores(const Instant& rows, simd::Panels inputs,
                                     bool unit_rows,
                                     absl::Span<const Hole> holes,
                                     VisitScores visit, const Threads& threads);

}  // namespace carls
