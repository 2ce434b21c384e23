#pragma once

#include <list>

#include "kernels/rows/row_bits.h"
#include "kernels/rows/rows.h"

namespace carls {

// Knows what has changed since some earlier states of a table, each of which
// has a mark: a number that a save of it carries. A mark costs two bits for
// each row. Not synchronised.
class Lineage final : public RowObserver {
 public:
  // That of the state which a server's log has reached. No other mark is 0.
  static constexpr int64_t kLogged = 0;

  struct Changes {
    int64_t mark;
    int64_t parent;
    RowId size;  // At the mark.
    RowBits rows = {}, sketch_lines = {};
    // Those of `rows` that differ in more than their count, date and tags.
    RowBits rewritten = {};
  };

  // Null if the table does not descend from that state, as far as it knows.
  const Changes* Since(int64_t mark) const {
    for (const Changes& changes : marks_) {
      if (changes.mark == mark) return &changes;
    }
    return nullptr;
  }

  // Whether nothing has changed since a save with this mark.
  bool IsAt(int64_t mark, const Rows& rows) const {
    const Changes* since = mark == kLogged ? nullptr : Since(mark);
    return since && since->rows.empty() && since->sketch_lines.empty() &&
           since->size == rows.size();
  }

  // Gives this mark to the table as it is now. Of the marks related to
  // `parent`, an archive will ask only for these two again.
  void Mark(int64_t mark, int64_t parent, const Rows& rows) {
    constexpr size_t kMostMarks = 16;
    const Changes* known = parent == kLogged ? nullptr : Since(parent);
    const int64_t grandparent = known ? known->parent : kLogged;
    marks_.remove_if([&](const Changes& other) {
      return known && other.mark != kLogged && other.mark != parent &&
             (other.mark == grandparent || other.parent == parent);
    });
    // The log's is set at every write, and keeps its memory.
    auto own =
        std::find_if(marks_.begin(), marks_.end(),
                     [&](const Changes& other) { return other.mark == mark; });
    if (own == marks_.end()) {
      Changes fresh = {mark, parent, rows.size()};
      fresh.rows.Reserve(rows.size());
      fresh.rewritten.Reserve(rows.size());
      fresh.sketch_lines.Reserve(rows.sketch().line_count());
      own = marks_.insert(own, std::move(fresh));
    }
    own->size = rows.size();
    own->rows.Clear();
    own->rewritten.Clear();
    own->sketch_lines.Clear();
    marks_.splice(marks_.end(), marks_, own);
    if (marks_.size() > kMostMarks)
      marks_.erase(std::next(marks_.begin(), marks_.front().mark == kLogged));
  }

  void Observe(const Rows& rows, const ChangeSet& changes) override try {
    if (changes.replaced) marks_.clear();
    for (Changes& since : marks_) Note(rows, changes, since);
  } catch (const std::bad_alloc&) {
    marks_.clear();  // The next saves are whole.
  }

 private:
  static void Note(const Rows& rows, const ChangeSet& changes, Changes& since) {
    since.rows.Reserve(rows.size());
    since.rewritten.Reserve(rows.size());
    const auto add = [&](absl::Span<const RowId> list, RowBits& bits) {
      for (RowId row : list) {
        if (row != kNoRow && row < rows.size()) bits.Add(row);
      }
    };
    const auto replace = [&](RowId row) {
      add({row}, since.rows);
      add({row}, since.rewritten);
    };
    changes.ForChanged(rows.size(), [&](auto list) { add(list, since.rows); });
    for (const auto list : changes.rewritten) add(list, since.rewritten);
    for (RowId i = 1; i <= changes.created; ++i) replace(rows.size() - i);
    for (const RemovedRow& removed : changes.removed) replace(removed.row);
    for (RowId line : changes.sketched) since.sketch_lines.Add(line);
    const size_t lines = changes.all_sketched ? rows.sketch().line_count() : 0;
    for (size_t line = 0; line < lines; ++line) since.sketch_lines.Add(line);
  }

  std::list<Changes> marks_;  // The oldest first.
};

}  // namespace carls
