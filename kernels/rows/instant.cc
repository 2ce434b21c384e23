#include "kernels/rows/instant.h"

#include <algorithm>
#include <new>
#include <utility>

namespace carls {

Instant::Reader::Reader(const Instant& instant)
    : lock_(instant.mutex_),
      instant_(instant),
      live_(instant.rows_->storage()) {
  if (instant.lost_) throw std::bad_alloc();
}

const float* Instant::Reader::Run(RowId first, size_t& count) {
  count = std::min(count, instant_.rows_->storage().RunFrom(first));
  size_t same = instant_.pages_.empty() ? count : 0;
  while (same < count && !instant_.OldOf(first + same)) ++same;
  if (same == count) return live_.Run(first, count);
  run_ = Buffer<float>(count * instant_.dim());
  for (size_t i = 0; i < count; ++i)
    Read(RowStorage::kValues, first + i, &run_[i * instant_.dim()]);
  return run_.data();
}

void Instant::Reader::Read(RowStorage::Part part, RowId row, float* to) const {
  const RowStorage& storage = instant_.rows_->storage();
  const Old* old = instant_.OldOf(row);
  if (old == nullptr) return storage.Read(part, row, to);
  const size_t first = part == RowStorage::kValues ? 0 : instant_.dim();
  std::copy_n(old->floats.get() + first, storage.width(part), to);
}

Instant::Instant(std::shared_ptr<const Rows> rows, absl::Mutex& mutex,
                 bool with_state)
    : rows_(std::move(rows)),
      mutex_(mutex),
      size_(rows_->size()),
      state_floats_(with_state ? rows_->state_floats() : 0) {
  rows_->AddWitness(this);
}

Instant::~Instant() { rows_->DropWitness(this); }

std::vector<RowId> Instant::OldRows() const {
  std::vector<RowId> rows;
  for (const Page& page : pages_) {
    for (const auto& [row, old] : page) rows.push_back(row);
  }
  return rows;
}

void Instant::ForgetBefore(RowId end) {
  for (RowId page = forgotten_ / kPageRows;
       !pages_.empty() && page < end / kPageRows; ++page)
    pages_[page] = Page();
  forgotten_ = end;
}

std::unique_ptr<Instant::Old> Instant::Copy(RowId row) const {
  auto old = std::make_unique<Old>();
  old->key = rows_->key(row);
  old->count = rows_->count(row);
  old->last_seen = rows_->last_seen(row);
  for (const TagIndex::Link& link : rows_->tags().LinksOf(row))
    old->tags.emplace_back(rows_->tags().name(link.tag));
  old->floats.reset(new float[dim() + state_floats_]);
  rows_->storage().Read(RowStorage::kValues, row, old->floats.get());
  if (state_floats_ > 0)
    rows_->storage().Read(RowStorage::kState, row, &old->floats[dim()]);
  return old;
}

// If memory runs short, the reader fails and the writer goes on.
void Instant::SetAside(absl::Span<const RowId> rows) try {
  constexpr size_t kAhead = 6, kBytesBetweenChecks = 32 << 20;
  const auto is_wanted = [&](RowId row) {
    return row >= forgotten_ && row < size_;
  };
  for (size_t i = 0; i < rows.size() && !lost_; ++i) {
    if (i + kAhead < rows.size() && is_wanted(rows[i + kAhead])) {
      rows_->PrefetchRecord(rows[i + kAhead]);
      rows_->storage().Prefetch(rows[i + kAhead]);
    }
    if (!is_wanted(rows[i])) continue;
    pages_.resize(CeilDiv(size_, kPageRows));
    std::unique_ptr<Old>& old = pages_[rows[i] / kPageRows][rows[i]];
    if (old != nullptr) continue;
    old = Copy(rows[i]);
    unchecked_bytes_ +=
        sizeof(Old) + old->key.size() + sizeof(float) * (dim() + state_floats_);
    if (unchecked_bytes_ < kBytesBetweenChecks) continue;
    unchecked_bytes_ = 0;
    if (!CheckMemory(8 * kBytesBetweenChecks, "").ok()) throw std::bad_alloc();
  }
} catch (const std::bad_alloc&) {
  lost_ = true;
  pages_ = std::vector<Page>();
}

}  // namespace carls
