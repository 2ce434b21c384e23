#pragma once

#include <deque>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "kernels/model/keys.h"

namespace carls {

// A tag's number lasts while some row has that tag.
using TagId = int32_t;
inline constexpr TagId kNoTag = -1;

// Each row's tags, and each tag's rows. A table without tags pays nothing. Only
// Add allocates. Not synchronised.
class TagIndex {
 public:
  // One tag of a row, and the row's place in that tag's list.
  struct Link {
    TagId tag;
    uint32_t place;
  };

  bool empty() const { return ids_.empty(); }
  // It depends on the tags alone, not on their history.
  int64_t bytes() const { return bytes_; }
  static constexpr int64_t kLinkBytes = 40, kTagBytes = 128;

  TagId Find(absl::string_view name) const {
    const auto found = ids_.find(name);
    return found == ids_.end() ? kNoTag : found->second;
  }
  absl::string_view name(TagId tag) const { return (*tags_)[tag].name; }
  // In no order. This and BitsOf also take a number that has lapsed.
  absl::Span<const RowId> RowsOf(TagId tag) const {
    return IsKnown(tag) ? (*tags_)[tag].rows : absl::Span<const RowId>();
  }
  // By their tags' numbers. kNoRow has none.
  absl::Span<const Link> LinksOf(RowId row) const {
    if (!links_ || static_cast<size_t>(row) >= links_->size()) return {};
    return (*links_)[row];
  }
  // A bit for each row up to the tag's last, if many have the tag; else empty.
  absl::Span<const uint64_t> BitsOf(TagId tag) const {
    return IsKnown(tag) ? (*tags_)[tag].bits : absl::Span<const uint64_t>();
  }
  template <class Name>
  void AppendNames(RowId row, std::vector<Name>& names) const {
    for (const Link& link : LinksOf(row)) names.emplace_back(name(link.tag));
  }
  bool Has(RowId row, TagId tag) const;

  // Returns the tag's number, or kNoTag if the row had it. If this throws,
  // nothing has changed.
  TagId Add(RowId row, absl::string_view name);
  // The row need not have the tag.
  void Drop(RowId row, TagId tag);
  void Clear(RowId row);
  // Clears a row, and gives its number to the table's last.
  void Remove(RowId row, RowId last);

 private:
  struct Tag {
    std::string name;
    std::vector<RowId> rows;
    std::vector<uint64_t> bits;
    TagId next_unused = kNoTag;
  };
  using Links = absl::InlinedVector<Link, 2>;

  bool IsKnown(TagId tag) const {
    return tags_ && static_cast<size_t>(tag) < tags_->size();
  }
  Link* FindLink(RowId row, TagId tag);
  TagId Create(absl::string_view name);
  void ReleaseIfUnused(TagId tag);

  // A deque grows without moving anything, but allocates even when empty.
  std::optional<std::deque<Tag>> tags_;
  std::optional<std::deque<Links>> links_;  // Up to the last row with a tag.
  absl::flat_hash_map<absl::string_view, TagId> ids_;
  TagId first_unused_ = kNoTag;
  int64_t bytes_ = 0;
};

}  // namespace carls
