#pragma once

#include <deque>
#include <optional>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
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
  bool Has(RowId row, TagId tag) const {
    const absl::Span<const Link> links = LinksOf(row);
    const Link* link = LowerLink(links, tag);
    return link != links.end() && link->tag == tag;
  }

  // Returns the tag's number, or kNoTag if the row had it. If this throws,
  // nothing has changed.
  TagId Add(RowId row, absl::string_view name) {
    // From this share of the rows on, bits take less room than the links do.
    constexpr size_t kDense = 256;
    TagId id = Find(name);
    if (id != kNoTag && Has(row, id)) return kNoTag;
    if (id == kNoTag) id = Create(name);
    const absl::Cleanup unless_linked = [&] { ReleaseIfUnused(id); };

    Tag& tag = (*tags_)[id];
    if (!links_) links_.emplace();
    links_->resize(std::max<size_t>(links_->size(), row + 1));
    if (tag.rows.size() == tag.rows.capacity())
      tag.rows.reserve(2 * tag.rows.size() + 1);
    const size_t words = links_->size() / 64 + 1;
    if (kDense * tag.rows.size() < links_->size() / 2) {
      tag.bits = std::vector<uint64_t>();
    } else if (!tag.bits.empty()) {
      tag.bits.resize(std::max(tag.bits.size(), words));
    } else if (kDense * tag.rows.size() >= links_->size()) {
      tag.bits.resize(words);
      for (RowId own : tag.rows) FlipBit(tag.bits, own);
    }
    (*links_)[row].insert(FindLink(row, id),
                          {id, static_cast<uint32_t>(tag.rows.size())});
    tag.rows.push_back(row);
    FlipBit(tag.bits, row);
    bytes_ += kLinkBytes;
    return id;
  }

  // The row need not have the tag.
  void Drop(RowId row, TagId id) {
    if (!Has(row, id)) return;
    Tag& tag = (*tags_)[id];
    Link* link = FindLink(row, id);
    FindLink(tag.rows.back(), id)->place = link->place;
    tag.rows[link->place] = tag.rows.back();
    tag.rows.pop_back();
    (*links_)[row].erase(link);
    FlipBit(tag.bits, row);
    bytes_ -= kLinkBytes;
    ReleaseIfUnused(id);
  }

  void Clear(RowId row) {
    while (!LinksOf(row).empty()) Drop(row, LinksOf(row).back().tag);
  }

  // Clears a row, and gives its number to the table's last.
  void Remove(RowId row, RowId last) {
    Clear(row);
    if (!links_ || static_cast<size_t>(last) >= links_->size()) return;
    for (const auto [id, place] : links_->back()) {
      Tag& tag = (*tags_)[id];
      tag.rows[place] = row;
      FlipBit(tag.bits, last);
      FlipBit(tag.bits, row);
    }
    if (row != last) (*links_)[row].swap(links_->back());
    links_->pop_back();
  }

 private:
  template <class Links>
  static auto LowerLink(Links& links, TagId tag) -> decltype(links.begin()) {
    return std::partition_point(
        links.begin(), links.end(),
        [tag](const Link& link) { return link.tag < tag; });
  }

  static void FlipBit(std::vector<uint64_t>& bits, RowId row) {
    if (!bits.empty()) bits[row / 64] ^= uint64_t{1} << row % 64;
  }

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
  Link* FindLink(RowId row, TagId tag) {
    return LowerLink((*links_)[row], tag);
  }

  TagId Create(absl::string_view name) {
    if (first_unused_ == kNoTag) {
      if (!tags_) tags_.emplace();
      tags_->emplace_back();
      first_unused_ = tags_->size() - 1;
    }
    Tag& tag = (*tags_)[first_unused_];
    tag.name = name;
    ids_.emplace(tag.name, first_unused_);
    bytes_ += kTagBytes + name.size();
    return std::exchange(first_unused_, tag.next_unused);
  }

  void ReleaseIfUnused(TagId id) {
    Tag& tag = (*tags_)[id];
    if (!tag.rows.empty()) return;
    ids_.erase(tag.name);
    bytes_ -= kTagBytes + tag.name.size();
    Tag unused;
    unused.next_unused = std::exchange(first_unused_, id);
    std::swap(tag, unused);
    if (ids_.empty()) *this = TagIndex();
  }

  // A deque grows without moving anything, but allocates even when empty.
  std::optional<std::deque<Tag>> tags_;
  std::optional<std::deque<Links>> links_;  // Up to the last row with a tag.
  absl::flat_hash_map<absl::string_view, TagId> ids_;
  TagId first_unused_ = kNoTag;
  int64_t bytes_ = 0;
};

}  // namespace carls
