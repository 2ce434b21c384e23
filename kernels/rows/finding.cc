// The ways in which Rows finds rows.

#include "kernels/rows/rows.h"

namespace carls {
namespace {

Key AsKey(Key key) { return key; }
Key AsKey(const int64_t& key) { return Int64Key(key); }

}  // namespace

RowId Rows::Find(Key key, uint64_t fingerprint) const {
  return index_.Find(fingerprint,
                     [&](RowId row) { return SameKey(this->key(row), key); });
}

template <class Given>
size_t Rows::FindByHash(const Given* keys, size_t count, RowId* rows) const {
  // A length that the compiler knows saves many instructions.
  const auto key_of = [brief = short_records_](const Record* record) {
    return std::is_same_v<Given, Key> && !brief
               ? record->key()
               : Key(record->inside, sizeof(int64_t));
  };
  // Three stages, each of which starts the memory reads that the next needs.
  constexpr size_t kLag = 32;
  struct Ahead {
    uint64_t fingerprint;
    KeyIndex::Window window;
  } ahead[kLag];
  const Record* guesses[kLag];
  size_t missing = 0;
  for (size_t next = 0; next < count + 2 * kLag; ++next) {
    Ahead& coming = ahead[next % kLag];
    const Record*& guess = guesses[next % kLag];
    if (const size_t i = next - 2 * kLag; i < count) {
      if (const Key key = AsKey(keys[i]);
          rows[i] != kNoRow && !SameKey(key_of(guess), key))
        rows[i] = Find(key, Fingerprint(key));
      missing += rows[i] == kNoRow;
    }
    if (const size_t i = next - kLag; i < count) {
      RowId row = coming.window.Guess();
      if (static_cast<uint32_t>(row) >= static_cast<uint32_t>(size_))
        row = index_.Find(coming.fingerprint, [](RowId) { return true; });
      if ((rows[i] = row) != kNoRow) simd::PrefetchLine(guess = &record(row));
    }
    if (next + kLag < count)
      __builtin_prefetch(AsKey(keys[next + kLag]).data());
    if (next < count) {
      coming.fingerprint = Fingerprint(AsKey(keys[next]));
      (coming.window = index_.WindowOf(coming.fingerprint)).Prefetch();
    }
  }
  return missing;
}

size_t Rows::FindIntegers(absl::Span<const int64_t> keys, RowId* rows) const {
  constexpr size_t kAtOnce = 1024;
  size_t missing = 0;
  for (size_t first = 0; first < keys.size(); first += kAtOnce) {
    const auto some = keys.subspan(first, kAtOnce);
    RowId* const own = rows + first;
    if (direct_.Find(some, own) == 0) continue;
    int64_t others[kAtOnce];
    uint16_t places[kAtOnce];
    RowId found[kAtOnce];
    size_t count = 0;
    for (size_t i = 0; i < some.size(); count += own[i++] == kNoRow) {
      others[count] = some[i];
      places[count] = i;
    }
    missing += FindByHash(others, count, found);
    for (size_t i = 0; i < count; ++i)
      direct_.Note(others[i], own[places[i]] = found[i]);
  }
  return missing;
}

size_t Rows::FindInto(Keys keys, RowId* rows) const {
  return keys.integers() ? FindIntegers({keys.integers(), keys.size()}, rows)
                         : FindByHash(keys.views(), keys.size(), rows);
}

Buffer<RowId> Rows::Find(Keys keys, const Threads& threads) const {
  Buffer<RowId> rows(keys.size());
  threads.For(keys.size(), Grain(0), [&](size_t begin, size_t end) {
    FindInto(keys.subspan(begin, end - begin), &rows[begin]);
  });
  return rows;
}

Buffer<RowId> Rows::Find(Keys keys, const KnownRows& known,
                         const Threads& threads) const {
  if (known.numbering != numbering_ || known.rows.size() != keys.size())
    return Find(keys, threads);
  Buffer<RowId> rows(keys.size());
  const uint32_t size = size_;
  uint32_t open = 0;
  for (size_t i = 0; i < keys.size(); ++i)
    open += static_cast<uint32_t>(rows[i] = known.rows[i]) >= size;
  // Keys that had no row may have one now, and many are quicker found together.
  if (open > keys.size() / 8) return Find(keys, threads);
  for (size_t i = 0; open > 0; ++i) {
    if (static_cast<uint32_t>(rows[i]) < size) continue;
    rows[i] = Find(keys[i], Fingerprint(keys[i]));
    --open;
  }
  return rows;
}

Buffer<RowId> Rows::Find(absl::Span<const RowRef> refs,
                         const Threads& threads) const {
  constexpr size_t kAhead = 16;
  const auto in_range = [&](RowRef ref) {
    return ref.row >= 0 && ref.row < size_;
  };
  Buffer<RowId> found(refs.size());
  threads.For(refs.size(), 8 * Grain(0), [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      if (refs[i].numbering == numbering_ && in_range(refs[i])) {
        found[i] = refs[i].row;
        continue;
      }
      if (i + kAhead < end && in_range(refs[i + kAhead]))
        PrefetchRecord(refs[i + kAhead].row);
      found[i] = Find(refs[i]);
    }
  });
  return found;
}

RowId Rows::Find(RowRef ref) const {
  if (ref.row < 0) return kNoRow;
  if (ref.row < size_ && fingerprint(ref.row) == ref.fingerprint)
    return ref.row;
  return FindFingerprint(ref.fingerprint);
}

RowId Rows::FindFingerprint(uint64_t fingerprint) const {
  return index_.Find(fingerprint, [&](RowId row) {
    return this->fingerprint(row) == fingerprint;
  });
}

}  // namespace carls
