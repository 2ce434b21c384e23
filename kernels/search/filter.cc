#include "kernels/search/filter.h"

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include "kernels/base/memory.h"

namespace carls {
namespace {

// A tag that no row has is kNoTag.
Filter::TagList FindTags(const TagIndex& index,
                         const std::optional<KeyLists>& lists, size_t query) {
  Filter::TagList found;
  for (Key tag : lists ? (*lists)[query] : Keys()) {
    if (!tag.empty()) found.push_back(index.Find(tag));
  }
  std::sort(found.begin(), found.end());
  found.erase(std::unique(found.begin(), found.end()), found.end());
  return found;
}

bool DropUnknown(Filter::TagList& tags) {
  const bool unknown = !tags.empty() && tags[0] == kNoTag;
  tags.erase(tags.begin(), tags.begin() + unknown);
  return unknown;
}

Filter::Tags TagsOf(const TagIndex& index, const SearchRequest& request,
                    size_t query) {
  Filter::Tags tags = {FindTags(index, request.with_tags, query),
                       FindTags(index, request.with_any_tag, query),
                       FindTags(index, request.without_tags, query)};
  tags.impossible = DropUnknown(tags.all);
  tags.impossible |= DropUnknown(tags.any) && tags.any.empty();
  DropUnknown(tags.none);
  return tags;
}

}  // namespace

RowSet::RowSet(const Rows& rows, Keys keys, const Threads& threads) {
  const Buffer<RowId> found = rows.Find(keys, threads);
  // Clearing the bits then costs less than finding the keys did.
  const bool dense = 1024 * keys.size() > static_cast<size_t>(rows.size());
  if (dense) bits_.resize(rows.size() / 64 + 1);
  few_.Reset(dense ? 0 : keys.size());
  rows_.reserve(keys.size());
  for (RowId row : found) {
    if (row == kNoRow || (dense ? Has(row) : !few_.Insert(row))) continue;
    if (dense) bits_[row / 64] |= uint64_t{1} << row % 64;
    rows_.push_back(row);
  }
}

Filter::Filter(const Rows& rows, std::vector<const RowSet*> within,
               const RowSet* denied, Tags tags)
    : rows_(rows),
      within_(std::move(within)),
      denied_(denied),
      tags_(std::move(tags)),
      source_size_(rows.size()) {
  const TagIndex& index = rows.tags();
  const double size = std::max(rows.size(), 1);
  // As if the conditions were independent.
  const auto require = [&](std::vector<absl::Span<const RowId>> lists) {
    size_t total = 0;
    for (const auto list : lists) total += list.size();
    share_ *= std::min(total / size, 1.0);
    if (total >= source_size_) return;
    source_size_ = total;
    sources_ = std::move(lists);
  };
  for (const RowSet* set : within_) require({set->rows()});
  for (TagId tag : tags_.all) require({index.RowsOf(tag)});
  std::vector<absl::Span<const RowId>> any;
  for (TagId tag : tags_.any) any.push_back(index.RowsOf(tag));
  if (!any.empty()) require(std::move(any));
  if (tags_.impossible) require({{}});
  if (denied_ != nullptr) share_ *= 1 - denied_->rows().size() / size;
  for (TagId tag : tags_.none) share_ *= 1 - index.RowsOf(tag).size() / size;
  conditions_ = within_.size() + (denied_ != nullptr) + tags_.impossible +
                tags_.all.size() + tags_.any.size() + tags_.none.size();
}

inline size_t Filter::CountOf(RowId row, const TagList& wanted) const {
  constexpr size_t kFew = 4;
  const TagIndex& index = rows_.tags();
  size_t count = 0;
  if (wanted.size() > kFew) {
    for (const TagIndex::Link& link : index.LinksOf(row))
      count += std::binary_search(wanted.begin(), wanted.end(), link.tag);
    return count;
  }
  for (TagId tag : wanted) {
    const auto bits = index.BitsOf(tag);
    count += bits.empty() ? index.Has(row, tag) : HasBit(bits, row);
  }
  return count;
}

bool Filter::Passes(RowId row) const {
  for (const RowSet* set : within_) {
    if (!set->Has(row)) return false;
  }
  return !tags_.impossible && !(denied_ != nullptr && denied_->Has(row)) &&
         CountOf(row, tags_.all) == tags_.all.size() &&
         (tags_.any.empty() || CountOf(row, tags_.any) > 0) &&
         CountOf(row, tags_.none) == 0;
}

std::vector<RowId> Filter::List() const {
  // The one condition of most filters is their source.
  if (conditions_ == 1 && sources_.size() == 1)
    return {sources_[0].begin(), sources_[0].end()};
  std::vector<RowId> list;
  for (RowId row = 0; sources_.empty() && row < rows_.size(); ++row) {
    if (Passes(row)) list.push_back(row);
  }
  RowMap seen;
  seen.Reset(sources_.size() > 1 ? source_size_ : 0);
  for (const auto source : sources_) {
    for (RowId row : source) {
      if (Passes(row) && (sources_.size() == 1 || seen.Insert(row)))
        list.push_back(row);
    }
  }
  return list;
}

Filters::Filters(const Rows& rows, const SearchRequest& request,
                 const Threads& threads) {
  const auto set_of = [&](Keys keys) {
    return &sets_.emplace_back(rows, keys, threads);
  };
  std::vector<const RowSet*> within;
  if (request.allow) within.push_back(set_of(*request.allow));
  if (request.among && request.among->size() == 1)
    within.push_back(set_of(request.among->keys));
  const RowSet* denied = request.deny.empty() ? nullptr : set_of(request.deny);

  const auto varies = [](const auto& lists) {
    return lists && lists->size() != 1;
  };
  const bool several = varies(request.with_tags) ||
                       varies(request.with_any_tag) ||
                       varies(request.without_tags);
  using Conditions =
      std::tuple<Filter::TagList, Filter::TagList, Filter::TagList, bool>;
  std::map<Conditions, Group*> known;
  Group* group = nullptr;
  for (size_t q = 0; q < request.exclude.size(); ++q) {
    if (q == 0 || several) {
      Filter::Tags tags = TagsOf(rows.tags(), request, q);
      Group*& found = known[{tags.all, tags.any, tags.none, tags.impossible}];
      if (found == nullptr)
        found = &groups_.emplace_back(
            Group{Filter(rows, within, denied, std::move(tags)), {}});
      group = found;
    }
    group->queries.push_back(q);
  }
}

}  // namespace carls
