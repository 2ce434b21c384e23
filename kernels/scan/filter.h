#pragma once

#include <cstdint>
#include <deque>
#include <utility>
#include <vector>

#include "absl/types/span.h"
#include "kernels/base/threads.h"
#include "kernels/model/row_map.h"
#include "kernels/model/search_request.h"
#include "kernels/rows/instant.h"

namespace carls {

inline bool HasBit(absl::Span<const uint64_t> bits, size_t i) {
  return i / 64 < bits.size() && (bits[i / 64] >> i % 64 & 1);
}

// Some of a table's rows.
class RowSet {
 public:
  // `found` may repeat a row, and may hold kNoRow.
  RowSet(RowId table_size, absl::Span<const RowId> found);

  bool Has(RowId row) const {
    return bits_.empty() ? few_.Contains(row) : HasBit(bits_, row);
  }
  // Distinct.
  absl::Span<const RowId> rows() const { return rows_; }

 private:
  std::vector<RowId> rows_;
  std::vector<uint64_t> bits_;
  RowMap few_;
};

// Which rows some queries may have. Making one does not visit the table.
class Filter {
 public:
  // Sorted and distinct. The numbers below kNoTag are those of outside tags.
  using TagList = std::vector<TagId>;
  // Each list has only tags that some row has.
  using Tags = std::vector<std::pair<FilterRule, TagList>>;

  // The sets must outlive it. `denied` may be null. The caller has shared the
  // table's lock since the instant. A row also has the tags of its key in
  // `outside`.
  Filter(const Instant& rows, std::vector<const RowSet*> within,
         const RowSet* denied, Tags tags, const Rows* outside = nullptr);

  bool passes_all() const { return conditions_ == 0; }
  // Needs a reader of the rows.
  bool Passes(RowId row) const;
  // An estimate of how many of the rows pass, from 0 to 1.
  double share() const { return share_; }

  // The rows that pass. Finding them is like testing `listing_cost` rows.
  std::vector<RowId> List() const;
  size_t listing_cost() const;

 private:
  size_t CountOf(RowId row, absl::Span<const TagId> wanted) const;
  size_t SizeOf(TagId tag) const;
  // An outside tag may name keys that have no row. This is an estimate.
  double ShareWithRows(TagId tag) const;
  // Distinct rows, among which are all that pass, and whether all of them do.
  std::pair<std::vector<RowId>, bool> Source() const;

  const Instant& rows_;
  const std::vector<const RowSet*> within_;
  const RowSet* const denied_;
  const Tags tags_;
  const Rows* const outside_;
  size_t conditions_;
  double share_ = 1;
  // The tags' numbers may lapse, and old rows know only names.
  absl::flat_hash_map<TagId, std::string> names_;
  // Every row that passes is in this set, or has one of these tags. With
  // neither, it may be any.
  const RowSet* source_set_ = nullptr;
  TagList source_tags_;
  size_t source_size_;
};

// A request's queries, grouped by their filter. That leaves out the lists of
// `exclude` and of an `among` for each query.
class Filters {
 public:
  struct Group {
    Filter filter;
    std::vector<size_t> queries;
  };

  // `now` is the instant of the rows as they are. `outside` may be null.
  Filters(const Instant& now, std::shared_ptr<const Rows> outside,
          const SearchRequest& request, const Threads& threads);

  const std::deque<Group>& groups() const { return groups_; }

 private:
  const std::shared_ptr<const Rows> outside_;
  std::deque<RowSet> sets_;
  std::deque<Group> groups_;
};

}  // namespace carls
