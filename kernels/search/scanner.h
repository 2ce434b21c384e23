#ifndef CARLS_KERNELS_SEARCH_SCANNER_H_
#define CARLS_KERNELS_SEARCH_SCANNER_H_

#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "kernels/base/packed_matrix.h"
#include "kernels/base/threads.h"
#include "kernels/model/keys.h"
#include "kernels/search/coded_rows.h"
#include "kernels/search/shortlist.h"
#include "kernels/simd/candidates.h"
#include "kernels/simd/screen.h"

namespace carls {

// Screens rows for a block of queries, on one thread, and offers what passes to
// their shortlists.
class Scanner {
 public:
  Scanner(const Ranking& ranking, absl::Span<const Query> queries,
          const Threads& threads);

  // Rows [begin, end) of the table. `begin` starts a strip of `coded`.
  void ScanTable(const CodedRows& coded, size_t begin, size_t end);
  // Distinct rows.
  void ScanList(absl::Span<const RowId> rows);

  // One for each query, with nothing left to score.
  std::vector<Shortlist> Finish() &&;

 private:
  size_t RowsScored() const;
  void ScreenCoded(const CodedRows& coded, size_t begin, size_t end);
  void ScreenFloats(absl::Span<const RowId> rows);
  simd::Screen screen() {
    return {queries_.size(), thresholds_.data(), candidates_.data()};
  }
  // Lets the shortlists act on what a screen has added.
  void Review();

  const Ranking& ranking_;
  const absl::Span<const Query> queries_;
  const Threads& threads_;
  std::vector<Shortlist> shortlists_;
  std::vector<float> thresholds_;
  std::vector<simd::Candidates*> candidates_;
  // Each form of the queries is made when its screen is first used.
  std::vector<simd::CodedQuery> coded_queries_;
  std::optional<PackedMatrix> packed_queries_;
};

}  // namespace carls

#endif  // CARLS_KERNELS_SEARCH_SCANNER_H_
