#include "kernels/rows/rows.h"

namespace carls {

TableOptions Backed(TableOptions options) {
  if (options.disk && !options.backing)
    options.backing =
        std::make_shared<Backing>(options.disk, options.RowBytes());
  return options;
}

Rows::Rows(const TableOptions& options)
    : key_type_(options.key_type),
      short_records_(options.disk && key_type_ == KeyType::kInt64),
      max_size_(options.max_size),
      index_(options.disk != nullptr),
      records_(sizeof(Record) >> short_records_),
      storage_(options.dim, options.value_type,
               options.optimizer.StateFloats(options.dim, options.bias),
               options.bias, Backed(options).backing),
      sketch_(options) {}

int64_t Rows::bytes(int64_t size) const {
  // A date, a place, and its share of a frequency tree and of the lineage.
  constexpr size_t kBesideRecord = 4 + 4 + 2;
  size = std::min<int64_t>(size, max_size_.value_or(kMaxRows));
  const int64_t order_of_use = max_size_ ? 2 * sizeof(RowId) : 0;
  return (storage_.pager() ? KeyIndex::DenseBytes(size) +
                                 size * (records_.width() + kBesideRecord)
                           : BytesFor(size, storage_.row_bytes())) +
         size * order_of_use + spilled_bytes_ + tags_.bytes() + sketch_.bytes();
}

Rows::~Rows() {
  for (RowId row = 0; row < size_; ++row) {
    if (IsSpilled(row)) delete[] record(row).outside.data;
  }
}

void Rows::Count(absl::Span<const simd::RowUpdate> rows, const uint32_t* uses) {
  for (size_t i = 0; i < rows.size(); ++i) {
    if (uses[i] > 0) PrefetchRecord(rows[i].number);
  }
  for (size_t i = 0; i < rows.size(); ++i) {
    if (uses[i] > 0) record(rows[i].number).count += uses[i];
  }
}

void Rows::Date(absl::Span<const RowId> rows, uint32_t clock) {
  constexpr size_t kAhead = 32;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i + kAhead < rows.size() && rows[i + kAhead] != kNoRow)
      simd::PrefetchLine(last_seen_[rows[i + kAhead]]);
    if (rows[i] != kNoRow) set_last_seen(rows[i], clock);
  }
}

void Rows::AppendMissing(Keys keys, Key padding, RowId* rows) {
  constexpr size_t kBatch = 32;
  size_t missing[kBatch];
  uint64_t fingerprints[kBatch];
  for (size_t next = 0; next < keys.size();) {
    size_t count = 0;
    for (; next < keys.size() && count < kBatch; ++next) {
      if (rows[next] != kNoRow || keys[next] == padding) continue;
      missing[count] = next;
      fingerprints[count] = Fingerprint(keys[next]);
      index_.WindowOf(fingerprints[count++]).Prefetch();
    }
    for (size_t i = 0; i < count; ++i) {
      // An earlier duplicate may have added it.
      const Key key = keys[missing[i]];
      const RowId row = Find(key, fingerprints[i]);
      rows[missing[i]] = row != kNoRow ? row : Append(key, fingerprints[i]);
    }
  }
}

void Rows::MakeRoomFor(size_t rows) {
  Reserve(rows);
  index_.Reserve(rows);
}

RowId Rows::Append(Key key, uint64_t fingerprint) {
  if (size_ == kMaxRows) throw std::bad_alloc();
  Reserve(size_ + 1);
  std::unique_ptr<char[]> spilled;
  if (key.size() > Record::kInlineBytes) spilled.reset(new char[key.size()]);
  index_.Insert(fingerprint, size_);

  Record& record = this->record(size_);
  record.count = 0;
  std::copy(key.begin(), key.end(), spilled ? spilled.get() : record.inside);
  if (short_records_) return size_++;
  record.fingerprint = fingerprint;
  record.length = std::min<size_t>(key.size(), Record::kInlineBytes + 1);
  if (spilled) {
    record.outside = {spilled.release(), static_cast<uint32_t>(key.size())};
    spilled_bytes_ += key.size();
  }
  return size_++;
}

void Rows::Remove(absl::Span<RemovedRow> rows) {
  if (rows.empty()) return;
  const RowId first_moved = size_ - 1;
  numbering_ += 2;
  high_water_ = std::max(high_water_, size_);
  for (auto& [row, last, fingerprint] : rows) {
    // An earlier removal may have moved it.
    while (row >= size_) row = rows[first_moved - row].row;
    WillChange({row, size_ - 1});
    fingerprint = this->fingerprint(row);
    EraseKey(row);
    tags_.Remove(row, last = --size_);
    if (row == last) continue;
    std::copy_n(records_[last], records_.width(), records_[row]);
    ForgetPlace(row);
    index_.Renumber(this->fingerprint(row), last, row);
    set_last_seen(row, last_seen(last));
    storage_.Move(storage_, last, row);
  }
  Trim();
}

void Rows::Overwrite(Rows& source, absl::Span<const RowId> places, RowId size) {
  Reserve(size);
  // The rows of `source` whose place has another key now.
  std::vector<RowId> arriving;
  for (RowId i = 0; i < source.size_; ++i) {
    if (places[i] >= size_ || key(places[i]) != source.key(i))
      arriving.push_back(i);
  }
  size_t indexed = 0;
  try {
    for (; indexed < arriving.size(); ++indexed)
      index_.Insert(source.fingerprint(arriving[indexed]),
                    places[arriving[indexed]]);
  } catch (const std::bad_alloc&) {
    for (RowId i : absl::MakeSpan(arriving).first(indexed))
      index_.Erase(source.fingerprint(i), places[i]);
    throw;
  }

  numbering_ += 2;
  high_water_ = std::max(high_water_, size_);
  for (RowId last = size_ - 1; last >= size; --last) {
    WillChange({last});
    EraseKey(last);
    tags_.Remove(last, last);
  }
  for (RowId i : arriving) {
    if (places[i] < size_) EraseKey(places[i]);
    std::copy_n(source.records_[i], records_.width(), records_[places[i]]);
    if (!source.IsSpilled(i)) continue;
    spilled_bytes_ += source.key(i).size();
    source.record(i).length = 0;
  }
  for (RowId i = 0; i < source.size_; ++i) {
    set_count(places[i], source.count(i));
    set_last_seen(places[i], source.last_seen(i));
    storage_.Move(source.storage_, i, places[i]);
    tags_.Clear(places[i]);
  }
  size_ = size;
  Trim();
}

void Rows::EraseKey(RowId row) {
  index_.Erase(fingerprint(row), row);
  ForgetPlace(row);
  if (!IsSpilled(row)) return;
  spilled_bytes_ -= key(row).size();
  delete[] record(row).outside.data;
}

void Rows::ForgetPlace(RowId row) {
  if (HasDirectIndex()) direct_.Note(Int64Value(key(row)), kNoRow);
}

void Rows::Reserve(size_t rows) {
  if (HasDirectIndex()) direct_.Reserve(rows);
  records_.Reserve(rows);
  last_seen_.Reserve(rows);
  storage_.Reserve(rows);
}

void Rows::Trim() {
  records_.Trim(size_);
  last_seen_.Trim(size_);
  storage_.Trim(size_);
}

void Rows::AddWitness(Witness* witness) const {
  absl::MutexLock lock(witnesses_mutex_);
  witnesses_.push_back(witness);
}

void Rows::DropWitness(Witness* witness) const {
  absl::MutexLock lock(witnesses_mutex_);
  witnesses_.erase(std::find(witnesses_.begin(), witnesses_.end(), witness));
}

void Rows::WillChange(absl::Span<const RowId> rows) const {
  if (rows.empty()) return;
  absl::MutexLock lock(witnesses_mutex_);
  for (Witness* witness : witnesses_) witness->SetAside(rows);
}

bool Rows::ShrinkIfSparse() {
  constexpr int64_t kWorthShrinking = 16 << 20;
  if (size_ > high_water_ / 4 ||
      BytesFor(high_water_, storage_.row_bytes()) < kWorthShrinking)
    return false;
  records_.ShrinkTo(size_);
  last_seen_.ShrinkTo(size_);
  storage_.Trim(size_, true);
  high_water_ = size_;
  direct_ = {};
  try {
    Reserve(size_);
    KeyIndex index(storage_.pager());
    for (RowId row = 0; row < size_; ++row) index.Insert(fingerprint(row), row);
    index_ = std::move(index);
  } catch (const std::bad_alloc&) {
    // The large index is still right.
  }
  return true;
}

}  // namespace carls
