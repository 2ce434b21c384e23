#include "kernels/rows/lineage.h"

namespace carls {
namespace {

void Note(const Rows& rows, const ChangeSet& changes, Lineage::Changes& since) {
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

}  // namespace

const Lineage::Changes* Lineage::Since(int64_t mark) const {
  for (const Changes& changes : marks_) {
    if (changes.mark == mark) return &changes;
  }
  return nullptr;
}

bool Lineage::IsAt(int64_t mark, const Rows& rows) const {
  const Changes* since = mark == kLogged ? nullptr : Since(mark);
  return since && since->rows.empty() && since->sketch_lines.empty() &&
         since->size == rows.size();
}

void Lineage::Mark(int64_t mark, int64_t parent, const Rows& rows) {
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

void Lineage::Observe(const Rows& rows, const ChangeSet& changes) try {
  if (changes.replaced) marks_.clear();
  for (Changes& since : marks_) Note(rows, changes, since);
} catch (const std::bad_alloc&) {
  marks_.clear();  // The next saves are whole.
}

}  // namespace carls
