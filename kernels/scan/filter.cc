#include "kernels/scan/filter.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "kernels/base/memory.h"

namespace carls {
namespace {

bool Satisfies(FilterRule rule, size_t held, size_t listed) {
  switch (rule) {
    case FilterRule::kAll:
      return held == listed;
    case FilterRule::kAny:
      return held > 0;
    case FilterRule::kNone:
      return held == 0;
  }
  return false;
}

// Turns an outside tag's number into that in a TagList, and back.
TagId Mirrored(TagId tag) { return 2 * kNoTag - tag; }

Filter::Tags TagsOf(const TagIndex& index, const Rows* outside,
                    const SearchFilters& filters, size_t query) {
  Filter::Tags conditions;
  for (const FilterKind& kind : kFilterKinds) {
    const std::optional<KeyLists>& lists = filters.*kind.lists;
    if (!kind.has_tags() || !lists) continue;
    Filter::TagList tags;
    for (Key tag : (*lists)[query]) {
      if (tag.empty()) continue;
      const size_t before = tags.size();
      for (TagId id : {outside ? Mirrored(outside->tags().Find(tag)) : kNoTag,
                       index.Find(tag)}) {
        if (id != kNoTag) tags.push_back(id);
      }
      if (kind.rule != FilterRule::kAll || tags.size() == before + 1) continue;
      if (tags.size() == before) return {{FilterRule::kAny, {}}};  // No row.
      // A row may have it from either side.
      conditions.push_back({FilterRule::kAny, {tags[before], tags.back()}});
      tags.resize(before);
    }
    std::sort(tags.begin(), tags.end());
    tags.erase(std::unique(tags.begin(), tags.end()), tags.end());
    if (!tags.empty() || !kind.passes_if_empty())
      conditions.emplace_back(kind.rule, std::move(tags));
  }
  return conditions;
}

}  // namespace

RowSet::RowSet(RowId table_size, absl::Span<const RowId> found) {
  // Clearing the bits then costs less than finding the keys did.
  const bool dense = 1024 * found.size() > static_cast<size_t>(table_size);
  if (dense) bits_.resize(table_size / 64 + 1);
  few_.Reset(dense ? 0 : found.size());
  rows_.reserve(found.size());
  for (RowId row : found) {
    if (row == kNoRow || (dense ? Has(row) : !few_.Insert(row))) continue;
    if (dense) bits_[row / 64] |= uint64_t{1} << row % 64;
    rows_.push_back(row);
  }
}

Filter::Filter(const Instant& rows, std::vector<const RowSet*> within,
               const RowSet* denied, Tags tags, const Rows* outside)
    : rows_(rows),
      within_(std::move(within)),
      denied_(denied),
      tags_(std::move(tags)),
      outside_(outside),
      source_size_(rows.size()) {
  const TagIndex& index = rows.live_tags();
  const double size = std::max(rows.size(), 1);
  // As if the conditions were independent.
  const auto require = [&](const RowSet* set, const TagList& any) {
    size_t total = set ? set->rows().size() : 0;
    for (TagId tag : any) total += SizeOf(tag);
    share_ *= std::min(total / size, 1.0);
    if (total >= source_size_) return;
    source_size_ = total;
    source_set_ = set;
    source_tags_ = any;
  };
  for (const RowSet* set : within_) require(set, {});
  conditions_ = within_.size() + (denied_ != nullptr);
  if (denied_ != nullptr) share_ *= 1 - denied_->rows().size() / size;
  for (const auto& [rule, listed] : tags_) {
    conditions_ += std::max<size_t>(listed.size(), 1);
    if (rule == FilterRule::kAny) require(nullptr, listed);
    for (TagId tag : listed) {
      if (tag > kNoTag) names_[tag] = index.name(tag);
      if (rule == FilterRule::kAll) require(nullptr, {tag});
      if (rule == FilterRule::kNone)
        share_ *= 1 - std::min(SizeOf(tag) * ShareWithRows(tag) / size, 1.0);
    }
  }
}

size_t Filter::SizeOf(TagId tag) const {
  return tag > kNoTag ? rows_.live_tags().RowsOf(tag).size()
                      : outside_->tags().RowsOf(Mirrored(tag)).size();
}

double Filter::ShareWithRows(TagId tag) const {
  if (tag >= kNoTag) return 1;
  const auto twins = outside_->tags().RowsOf(Mirrored(tag));
  double tried = 0, found = 0;
  for (size_t i = 0; i < twins.size(); i += twins.size() / 32 + 1, ++tried) {
    const uint64_t fingerprint = Fingerprint(outside_->key(twins[i]));
    found += rows_.live().FindFingerprint(fingerprint) != kNoRow;
  }
  return found / std::max(tried, 1.0);
}

size_t Filter::listing_cost() const {
  // The rows of an outside tag must be found by their keys.
  const bool by_keys = !source_tags_.empty() && source_tags_[0] < kNoTag;
  return source_size_ * (by_keys ? 8 : 1);
}

inline size_t Filter::CountOf(RowId row, absl::Span<const TagId> wanted) const {
  constexpr size_t kFew = 4;
  const TagIndex& index = rows_.live_tags();
  size_t count = 0;
  if (!wanted.empty() && wanted[0] < kNoTag) {
    const RowId twin = outside_->FindFingerprint(Fingerprint(rows_.key(row)));
    for (; !wanted.empty() && wanted[0] < kNoTag; wanted.remove_prefix(1))
      count += outside_->tags().Has(twin, Mirrored(wanted[0]));
  }
  if (const Instant::Old* old = rows_.OldOf(row)) {
    for (TagId tag : wanted)
      count += std::count(old->tags.begin(), old->tags.end(), names_.at(tag));
    return count;
  }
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
  if (denied_ != nullptr && denied_->Has(row)) return false;
  for (const auto& [rule, listed] : tags_) {
    if (!Satisfies(rule, CountOf(row, listed), listed.size())) return false;
  }
  return true;
}

std::pair<std::vector<RowId>, bool> Filter::Source() const {
  // The one condition of most filters is their source.
  if (source_set_ != nullptr)
    return {{source_set_->rows().begin(), source_set_->rows().end()},
            conditions_ == 1};
  if (source_tags_.empty()) {
    std::vector<RowId> all(source_size_);
    std::iota(all.begin(), all.end(), 0);
    return {std::move(all), conditions_ == 0};
  }
  const Instant::Reader reader(rows_);
  std::vector<RowId> list = rows_.OldRows();
  const bool all_pass = list.empty() && conditions_ == 1;
  RowMap seen;
  seen.Reset(source_tags_.size() > 1 ? source_size_ : 0);
  for (TagId tag : source_tags_) {
    Buffer<RowId> found;
    if (tag < kNoTag) {
      std::vector<Key> keys;
      for (RowId twin : outside_->tags().RowsOf(Mirrored(tag)))
        keys.push_back(outside_->key(twin));
      found = rows_.live().Find(keys, {});
    }
    for (RowId row :
         tag < kNoTag ? found.span() : rows_.live_tags().RowsOf(tag)) {
      if (row != kNoRow && row < rows_.size() && !rows_.OldOf(row) &&
          (source_tags_.size() == 1 || seen.Insert(row)))
        list.push_back(row);
    }
  }
  return {std::move(list), all_pass};
}

std::vector<RowId> Filter::List() const {
  constexpr size_t kAtOnce = 1 << 16;
  auto [list, all_pass] = Source();
  if (all_pass) return std::move(list);
  size_t kept = 0;
  for (size_t first = 0; first < list.size(); first += kAtOnce) {
    const Instant::Reader reader(rows_);
    for (RowId row : absl::MakeSpan(list).subspan(first, kAtOnce))
      kept += Passes(list[kept] = row);
  }
  list.resize(kept);
  return std::move(list);
}

Filters::Filters(const Instant& now, std::shared_ptr<const Rows> outside,
                 const SearchRequest& request, const Threads& threads)
    : outside_(std::move(outside)) {
  const Rows& rows = now.live();
  const auto set_of = [&](Keys keys) {
    return &sets_.emplace_back(rows.size(), rows.Find(keys, threads).span());
  };
  const SearchFilters& filters = request.filters;
  std::vector<const RowSet*> within;
  for (const auto& lists : {filters.allow, filters.among}) {
    if (lists && lists->size() == 1) within.push_back(set_of(lists->keys));
  }
  const bool denies = filters.deny && !filters.deny->keys.empty();
  const RowSet* denied = denies ? set_of(filters.deny->keys) : nullptr;

  bool tags_vary = false;
  for (const FilterKind& kind : kFilterKinds) {
    const std::optional<KeyLists>& lists = filters.*kind.lists;
    tags_vary |= kind.has_tags() && lists && lists->size() != 1;
  }
  std::map<Filter::Tags, Group*> known;
  Group* group = nullptr;
  for (size_t q = 0; q < request.query_count(); ++q) {
    if (q == 0 || tags_vary) {
      Filter::Tags tags = TagsOf(rows.tags(), outside_.get(), filters, q);
      Group*& found = known[tags];
      if (found == nullptr)
        found = &groups_.emplace_back(Group{
            Filter(now, within, denied, std::move(tags), outside_.get()), {}});
      group = found;
    }
    group->queries.push_back(q);
  }
}

}  // namespace carls
