#include "kernels/rows/tag_index.h"

#include <utility>

#include "absl/cleanup/cleanup.h"

namespace carls {
namespace {

template <class Links>
auto LowerLink(Links& links, TagId tag) {
  return std::partition_point(
      links.begin(), links.end(),
      [tag](const TagIndex::Link& link) { return link.tag < tag; });
}

void FlipBit(std::vector<uint64_t>& bits, RowId row) {
  if (!bits.empty()) bits[row / 64] ^= uint64_t{1} << row % 64;
}

}  // namespace

bool TagIndex::Has(RowId row, TagId tag) const {
  const absl::Span<const Link> links = LinksOf(row);
  const Link* link = LowerLink(links, tag);
  return link != links.end() && link->tag == tag;
}

TagIndex::Link* TagIndex::FindLink(RowId row, TagId tag) {
  return LowerLink((*links_)[row], tag);
}

TagId TagIndex::Create(absl::string_view name) {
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

void TagIndex::ReleaseIfUnused(TagId id) {
  Tag& tag = (*tags_)[id];
  if (!tag.rows.empty()) return;
  ids_.erase(tag.name);
  bytes_ -= kTagBytes + tag.name.size();
  Tag unused;
  unused.next_unused = std::exchange(first_unused_, id);
  std::swap(tag, unused);
  if (ids_.empty()) *this = TagIndex();
}

TagId TagIndex::Add(RowId row, absl::string_view name) {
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

void TagIndex::Drop(RowId row, TagId id) {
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

void TagIndex::Clear(RowId row) {
  while (!LinksOf(row).empty()) Drop(row, LinksOf(row).back().tag);
}

void TagIndex::Remove(RowId row, RowId last) {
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

}  // namespace carls
