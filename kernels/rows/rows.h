#pragma once

#include <random>

#include "absl/synchronization/mutex.h"
#include "kernels/base/chunked_array.h"
#include "kernels/base/threads.h"
#include "kernels/model/change_set.h"
#include "kernels/model/options.h"
#include "kernels/rows/direct_index.h"
#include "kernels/rows/key_index.h"
#include "kernels/rows/row_storage.h"
#include "kernels/rows/sketch.h"
#include "kernels/rows/tag_index.h"
#include "kernels/simd/prefetch.h"

namespace carls {

// These options, with a backing if they have a disk.
TableOptions Backed(TableOptions options);

// What a table stores: each row's key, count, time, values, optimizer state
// and tags, and the counts of keys without rows. Not synchronised.
class Rows {
 public:
  // A row's record, and its share of the index and of a frequency tree.
  static constexpr int64_t kRowOverhead = 60;

  // Is shown each row before it changes or goes.
  class Witness {
   public:
    // The list may repeat a row, and may hold kNoRow. Does not throw.
    virtual void SetAside(absl::Span<const RowId> rows) = 0;

   protected:
    ~Witness() = default;
  };

  explicit Rows(const TableOptions& options);
  Rows(const Rows&) = delete;
  Rows& operator=(const Rows&) = delete;
  ~Rows();

  size_t dim() const { return storage_.dim(); }
  size_t width() const { return storage_.width(RowStorage::kValues); }
  size_t state_floats() const { return storage_.width(RowStorage::kState); }
  RowId size() const { return size_; }
  // About the memory in use, less that of the rows past max_size. It depends on
  // the rows alone, not on their history.
  int64_t bytes() const { return bytes(size_); }
  // The same if it had `size` rows. It leaves out the cache of rows on disk.
  int64_t bytes(int64_t size) const;
  void set_max_size(std::optional<int64_t> size) { max_size_ = size; }
  static int64_t BytesFor(int64_t rows, size_t row_bytes) {
    constexpr int64_t kEmpty = 8 << 10;
    return kEmpty + rows * (kRowOverhead + row_bytes);
  }

  Key key(RowId row) const {
    return short_records_ ? Key(record(row).inside, sizeof(int64_t))
                          : record(row).key();
  }
  uint64_t fingerprint(RowId row) const {
    return short_records_ ? Fingerprint(key(row)) : record(row).fingerprint;
  }
  RowRef ref(RowId row) const { return {fingerprint(row), row, numbering_}; }
  int64_t count(RowId row) const { return record(row).count; }
  void set_count(RowId row, int64_t count) { record(row).count = count; }
  uint32_t last_seen(RowId row) const { return *last_seen_[row]; }
  void set_last_seen(RowId row, uint32_t clock) { *last_seen_[row] = clock; }
  // Threads may count different rows at once.
  void Count(absl::Span<const simd::RowUpdate> rows, const uint32_t* uses);
  // The list may repeat a row, and may hold kNoRow.
  void Date(absl::Span<const RowId> rows, uint32_t clock);
  const RowStorage& storage() const { return storage_; }
  RowStorage& storage() { return storage_; }
  const TagIndex& tags() const { return tags_; }
  TagIndex& tags() { return tags_; }
  const Sketch& sketch() const { return sketch_; }
  Sketch& sketch() { return sketch_; }

  // These two are safe to call from many threads, without the store's lock.
  void AddWitness(Witness* witness) const;
  void DropWitness(Witness* witness) const;

  // Prefetches the key, reference and count.
  void PrefetchRecord(RowId row) const { simd::PrefetchLine(records_[row]); }

  // Writes each key's row, or kNoRow. Returns how many have none.
  size_t FindInto(Keys keys, RowId* rows) const;
  // The same, on all threads.
  Buffer<RowId> Find(Keys keys, const Threads& threads) const;
  // The same, but quicker if what is `known` of the keys still holds.
  Buffer<RowId> Find(Keys keys, const KnownRows& known,
                     const Threads& threads) const;
  uint32_t numbering() const { return numbering_; }
  Buffer<RowId> Find(absl::Span<const RowRef> refs,
                     const Threads& threads) const;

  RowId FindFingerprint(uint64_t fingerprint) const;

  // Gives a row to each key but `padding` whose entry in `rows` is kNoRow, and
  // enters it there. New rows have count 0 and no values or state yet. If this
  // throws, some may have been added.
  void AppendMissing(Keys keys, Key padding, RowId* rows);
  // Makes room for this many in all. Until there are more, appending leaves the
  // storage alone, so other threads may fill it meanwhile.
  void MakeRoomFor(size_t rows);

  // Removes distinct rows in turn, given by their numbers before the call, and
  // fills in the rest of each entry. Does not throw.
  void Remove(absl::Span<RemovedRow> rows);
  // Makes this `size` rows long, and puts row i of `source` at places[i]. Those
  // rise, cover all new rows, and leave no key twice. It takes the rows of
  // `source` away, and leaves the rows without tags. If it throws, nothing has
  // changed.
  void Overwrite(Rows& source, absl::Span<const RowId> places, RowId size);
  // If most rows have gone, gives back their memory and says so. Does not
  // throw.
  bool ShrinkIfSparse();

 private:
  friend class Edit;

  // Half a cache line, with a short key inside it. A table on disk with int64
  // keys stores only the first half of that.
  struct Record {
    static constexpr uint8_t kInlineBytes = 15;
    struct Spilled {
      char* data;
      uint32_t size;
    } __attribute__((packed));

    bool spilled() const { return length > kInlineBytes; }
    Key key() const {
      return spilled() ? Key(outside.data, outside.size) : Key(inside, length);
    }

    int64_t count;
    union {
      char inside[kInlineBytes];
      Spilled outside;
    };
    uint8_t length;
    uint64_t fingerprint;
  };
  static_assert(sizeof(Record) == 32);

  // Shows these rows to the witnesses. An Edit does so for the rows that change
  // in place, and Remove and Overwrite for those that move or go.
  void WillChange(absl::Span<const RowId> rows) const;
  template <class Given>
  size_t FindByHash(const Given* keys, size_t count, RowId* rows) const;
  size_t FindIntegers(absl::Span<const int64_t> keys, RowId* rows) const;
  Record& record(RowId row) const {
    return *reinterpret_cast<Record*>(records_[row]);
  }
  bool IsSpilled(RowId row) const {
    return !short_records_ && record(row).spilled();
  }
  bool HasDirectIndex() const {
    return key_type_ == KeyType::kInt64 && !short_records_;
  }
  void ForgetPlace(RowId row);
  RowId Find(Key key, uint64_t fingerprint) const;
  RowId Find(RowRef ref) const;
  RowId Append(Key key, uint64_t fingerprint);
  void Reserve(size_t rows);
  void Trim();
  void EraseKey(RowId row);

  const KeyType key_type_;
  const bool short_records_;
  std::optional<int64_t> max_size_;
  RowId size_ = 0;
  // The most rows since the last shrink, as far as Remove has seen.
  RowId high_water_ = 0;
  // Changes whenever a row goes, and is unlike any other table's. It is odd, so
  // a reference with numbering 0 is always checked.
  uint32_t numbering_ = std::random_device()() | 1;
  int64_t spilled_bytes_ = 0;
  KeyIndex index_;
  DirectIndex direct_;
  ChunkedArray<char> records_;
  ChunkedArray<uint32_t> last_seen_;
  RowStorage storage_;
  TagIndex tags_;
  Sketch sketch_;
  mutable absl::Mutex witnesses_mutex_;
  mutable std::vector<Witness*> witnesses_ ABSL_GUARDED_BY(witnesses_mutex_);
};

// Something that derives from a table's rows, and follows every write. Both
// methods are called by the table's one writer, while nobody reads.
class RowObserver {
 public:
  virtual ~RowObserver() = default;

  // Comes before a write that would leave the table with these rows. It makes
  // room for them, or refuses the write by a Failure or by std::bad_alloc.
  virtual void Prepare(const Rows&) {}

  // Comes after each write, with empty changes if that was undone. It does not
  // throw.
  virtual void Observe(const Rows& rows, const ChangeSet& changes) = 0;
};

}  // namespace carls
