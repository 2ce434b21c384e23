#include "kernels/rows/instant.h"

#include "kernels/rows/budget.h"

namespace carls {

Instant::Reader::Reader(const Instant& instant, absl::Span<const RowId> rows,
                        Access access)
    : pin_(instant.rows_->storage(), rows, access),
      lock_(instant.mutex_),
      instant_(instant),
      live_(instant.rows_->storage()) {
  if (instant.lost_) std::rethrow_exception(instant.lost_);
}

const float* Instant::Reader::Run(RowId first, size_t& count) const {
  count = std::min(count, live_.RunFrom(first));
  size_t same = instant_.pages_.empty() ? count : 0;
  while (same < count && !instant_.OldOf(first + same)) ++same;
  if (same == count && !live_.pager())
    return AsFloats(live_.Stored(first), count);
  float* run = Room(count);
  for (size_t i = 0; i < count; ++i)
    Read(first + i, run + i * instant_.width(), true);
  return run;
}

float* Instant::Reader::Room(size_t rows) const {
  if (floats_.size() < rows * instant_.width())
    floats_ = Buffer<float>(rows * instant_.width());
  return floats_.data();
}

Instant::Instant(std::shared_ptr<const Rows> rows, absl::Mutex& mutex,
                 bool with_state)
    : rows_(std::move(rows)),
      mutex_(mutex),
      size_(rows_->size()),
      with_state_(with_state) {
  rows_->AddWitness(this);
}

Instant::~Instant() {
  rows_->DropWitness(this);
  if (cached_ > 0) disk()->cached -= cached_;
}

Disk* Instant::disk() const {
  const Pager* pager = rows_->storage().pager();
  return pager ? &pager->backing().disk : nullptr;
}

std::vector<RowId> Instant::Stretch(RowId first, size_t count) const {
  std::vector<RowId> rows(disk() ? count : 0);
  std::iota(rows.begin(), rows.end(), first);
  return rows;
}

void Instant::ForTags(size_t count, absl::FunctionRef<RowId(size_t)> row_at,
                      absl::FunctionRef<void(size_t, Keys)> visit) const {
  constexpr size_t kAtOnce = 16384;
  std::vector<Key> names;
  for (size_t first = 0; first < count; first += kAtOnce) {
    const Reader reader(*this);
    for (size_t i = first; i < std::min(count, first + kAtOnce); ++i) {
      names.clear();
      if (const Old* old = OldOf(row_at(i))) {
        names.assign(old->tags.begin(), old->tags.end());
      } else {
        rows_->tags().AppendNames(row_at(i), names);
      }
      visit(i, names);
    }
  }
}

std::vector<RowId> Instant::OldRows() const {
  std::vector<RowId> rows;
  for (const Page& page : pages_) {
    for (const auto& [row, old] : page) rows.push_back(row);
  }
  return rows;
}

void Instant::ForgetBefore(RowId end) {
  for (RowId page = forgotten_ / kPageRows;
       !pages_.empty() && page < end / kPageRows; ++page) {
    Count(-static_cast<int64_t>(pages_[page].size()));
    pages_[page] = Page();
  }
  forgotten_ = end;
}

void Instant::Count(int64_t rows) {
  if (!disk()) return;
  rows *= sizeof(Old) + 128 + rows_->storage().row_bytes();
  cached_ += rows;
  disk()->cached += rows;
}

std::unique_ptr<Instant::Old> Instant::Copy(RowId row) const {
  auto old = std::make_unique<Old>();
  old->key = rows_->key(row);
  old->count = rows_->count(row);
  old->last_seen = rows_->last_seen(row);
  rows_->tags().AppendNames(row, old->tags);
  old->parts =
      Buffer<char>(bytes(RowStorage::kValues) + bytes(RowStorage::kState));
  char* next = old->parts.data();
  for (const auto part : {RowStorage::kValues, RowStorage::kState})
    next = std::copy_n(rows_->storage().Stored(row, part), bytes(part), next);
  return old;
}

// If memory runs short or the disk fails, the reader fails and the writer goes
// on.
void Instant::SetAside(absl::Span<const RowId> rows) try {
  constexpr size_t kAhead = 6, kBytesBetweenChecks = 32 << 20;
  const auto is_wanted = [&](RowId row) {
    return row >= forgotten_ && row < std::min(size_, rows_->size());
  };
  for (size_t i = 0; i < rows.size() && !lost_; ++i) {
    if (constexpr size_t kAtOnce = 512; i % kAtOnce == 0 && disk()) {
      std::vector<RowId> coming;
      absl::c_copy_if(rows.subspan(i, kAtOnce), std::back_inserter(coming),
                      is_wanted);
      rows_->storage().Fetch(coming, Access::kScan);
    }
    if (i + kAhead < rows.size() && is_wanted(rows[i + kAhead])) {
      rows_->PrefetchRecord(rows[i + kAhead]);
      rows_->storage().Prefetch(rows[i + kAhead]);
    }
    if (!is_wanted(rows[i])) continue;
    pages_.resize(CeilDiv(size_, kPageRows));
    std::unique_ptr<Old>& old = pages_[rows[i] / kPageRows][rows[i]];
    if (old != nullptr) continue;
    old = Copy(rows[i]);
    Count(1);
    if (cached_ > 0)
      disk()->CheckFits("A save or a search beside so many writes", cached_);
    unchecked_bytes_ += sizeof(Old) + old->key.size() + old->parts.size();
    if (unchecked_bytes_ < kBytesBetweenChecks) continue;
    unchecked_bytes_ = 0;
    if (!Succeeds([] { CheckMemory(8 * kBytesBetweenChecks, ""); }))
      throw std::bad_alloc();
  }
} catch (const std::exception&) {
  lost_ = std::current_exception();
  pages_ = std::vector<Page>();
}

}  // namespace carls
