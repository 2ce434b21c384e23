#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "kernels/base/threads.h"
#include "kernels/index/cells.h"
#include "kernels/scan/query.h"
#include "kernels/scan/shortlist.h"
#include "kernels/simd/screen.h"

namespace carls {

// Some of a cell's rows, for some of a scanner's queries.
struct Visit {
  const Cell* cell;
  uint32_t begin;  // It starts a block.
  uint32_t end;
  absl::Span<const uint32_t> queries;
};

// Screens rows for a block of queries, on one thread, and offers what passes to
// their shortlists. No query may meet a row twice.
class Scanner {
 public:
  // One that is not `exact` may, rarely, rule out a row that it should not.
  Scanner(const Ranking& ranking, Queries queries, const Threads& threads,
          bool exact = true);

  // Always of the same cells.
  void Scan(const Cells& cells, absl::Span<const Visit> visits);
  // Calls scan(scanner, part) for each part, on a thread and with a scanner of
  // its own. Then this one's shortlists have what all found, and are settled.
  void InParts(size_t parts, absl::FunctionRef<void(Scanner&, size_t)> scan);
  // Scores the rows for all queries.
  void ScoreAll(absl::Span<const RowId> rows);

  // Whether a query, at this threshold, is sure to notice the row.
  bool Notices(const Cells& cells, size_t query, RowId row, float threshold);
  // Whether a row of this band, and of up to this norm in its units, could
  // still make a query's list.
  bool IsInReach(size_t query, const Band& band, float reach) const;
  Shortlist& shortlist(size_t query) { return shortlists_[query]; }
  Queries queries() const { return queries_; }
  // The numbers of all queries.
  absl::Span<const uint32_t> all() const { return all_; }
  // In pairs of a query and a row screened.
  double work() const { return work_; }

 private:
  // A query as the frame has it.
  struct Framed {
    simd::CodedQuery coded;
    double centre_product;
  };

  void ScanInMemory(const Cells& cells, absl::Span<const Visit> visits);
  void EncodeQueries(const Frame& frame);
  // Sets the targets to those of a visit's queries that its cell can serve.
  void Aim(const Visit& visit);
  simd::Screen ScreenFor(const Band& band, bool coarse) const;
  // Screens by the coarse codes or by the whole, whichever has been quicker.
  // Returns how many targets it has listed in `reached_`.
  size_t ScreenCodes(const Band& band, const simd::Tile& tile,
                     const simd::Tile& next);
  void Screen(const Band& band, const simd::Tile& tile, const simd::Tile& next);
  void Score(absl::Span<const RowId> rows, absl::Span<const uint32_t> queries);

  const Ranking& ranking_;
  const Queries queries_;
  const Threads& threads_;
  const bool exact_;
  const Buffer<uint8_t> scratch_;
  const Buffer<uint32_t> reached_;
  std::vector<Shortlist> shortlists_;
  std::vector<uint32_t> all_;
  std::vector<Framed> framed_;
  std::vector<simd::Target> targets_;
  std::vector<uint32_t> aimed_;  // The query of each target.
  double work_ = 0;
  // How much longer screening has taken than scoring every row would have, in
  // about nanoseconds. While it is above zero, rows are scored in order.
  double regret_;
  const double least_regret_;
  // The same for the coarse codes, beside the whole ones.
  double coarse_regret_;
};

}  // namespace carls
