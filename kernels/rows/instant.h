#pragma once

#include <exception>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/threads.h"
#include "kernels/rows/rows.h"

namespace carls {

// A table's rows as they were at one moment, for a long read that must not hold
// writers up. A writer first sets each row aside that it is about to change, so
// an instant costs the memory of the rows that change while it lasts.
class Instant final : private Rows::Witness {
 public:
  // A row that has changed or gone since.
  struct Old {
    std::string key;
    int64_t count;
    uint32_t last_seen;
    std::vector<std::string> tags;
    Buffer<char> parts;  // The values, then any state, as they were stored.
  };

  // Keeps writers out, so make one for each short piece of work, and start no
  // parallel loop meanwhile. What it returns is good while it lives. Throws
  // if the old rows did not fit in memory, or could not be read.
  class Reader {
   public:
    // It first fetches those of the rows that are on disk, together.
    explicit Reader(const Instant& instant, absl::Span<const RowId> rows = {},
                    Access access = Access::kRead);

    // As RowStorage's.
    const char* Stored(RowId row,
                       RowStorage::Part part = RowStorage::kValues) const {
      const Old* old = instant_.OldOf(row);
      if (old == nullptr) return live_.Stored(row, part);
      return old->parts.data() + (part == RowStorage::kValues
                                      ? 0
                                      : live_.bytes(RowStorage::kValues));
    }
    simd::StoredRows View(const void* const* rows) const {
      return live_.View(rows);
    }
    float BiasOf(const void* stored) const { return live_.BiasOf(stored); }
    // These two give values and any bias as floats, good until the next call.
    const float* Row(RowId row) const { return AsFloats(Stored(row), 1); }
    // Consecutive rows from `first` on: at least one, and at most `count`,
    // which becomes their number.
    const float* Run(RowId first, size_t& count) const;
    void Prefetch(RowId row) const {
      if (!instant_.OldOf(row)) live_.Prefetch(row);
    }
    void Read(RowId row, float* to, bool biased = false) const {
      simd::Widen(live_.type(), Stored(row),
                  biased ? instant_.width() : instant_.dim(), to);
    }

   private:
    const float* AsFloats(const char* stored, size_t rows) const {
      if (live_.type() == ValueType::kFloat32)
        return reinterpret_cast<const float*>(stored);
      simd::Widen(live_.type(), stored, rows * instant_.width(), Room(rows));
      return floats_.data();
    }
    float* Room(size_t rows) const;

    const PagedArray::Pin pin_;
    const SharedLock lock_;
    const Instant& instant_;
    const RowStorage& live_;
    mutable Buffer<float> floats_;
  };

  // Writers of `rows` hold `mutex`, and the caller shares it.
  Instant(std::shared_ptr<const Rows> rows, absl::Mutex& mutex,
          bool with_state = false);
  ~Instant();

  size_t dim() const { return rows_->dim(); }
  size_t width() const { return rows_->width(); }
  bool has_bias() const { return width() > dim(); }
  // Of a part of a row, as it is stored.
  size_t bytes(RowStorage::Part part) const {
    return part == RowStorage::kValues || with_state_
               ? rows_->storage().bytes(part)
               : 0;
  }
  RowId size() const { return size_; }
  Disk* disk() const;  // Or null.
  // For a Reader of so many rows in turn. Without a disk, it is empty.
  std::vector<RowId> Stretch(RowId first, size_t count) const;

  // Calls visit(i, the tags of row_at(i)) for each i below `count`. It makes
  // its own Readers, and the names last for one visit.
  void ForTags(size_t count, absl::FunctionRef<RowId(size_t)> row_at,
               absl::FunctionRef<void(size_t, Keys)> visit) const;

  // All that follows needs a Reader on this thread.

  // Or null, if the row is as it was.
  const Old* OldOf(RowId row) const {
    if (pages_.empty()) return nullptr;
    const Page& page = pages_[row / kPageRows];
    const auto found = page.find(row);
    return found == page.end() ? nullptr : found->second.get();
  }
  std::vector<RowId> OldRows() const;
  // They say nothing of the old rows.
  const Rows& live() const { return *rows_; }
  const TagIndex& live_tags() const { return rows_->tags(); }

  Key key(RowId row) const {
    const Old* old = OldOf(row);
    return old ? old->key : rows_->key(row);
  }
  int64_t count(RowId row) const {
    const Old* old = OldOf(row);
    return old ? old->count : rows_->count(row);
  }
  uint32_t last_seen(RowId row) const {
    const Old* old = OldOf(row);
    return old ? old->last_seen : rows_->last_seen(row);
  }
  void PrefetchRecord(RowId row) const {
    if (!OldOf(row)) rows_->PrefetchRecord(row);
  }

  // For its only reader, which will not ask for the rows below `end` again.
  void ForgetBefore(RowId end);

 private:
  // Many small maps grow without a pause, and can be freed in turn.
  static constexpr RowId kPageRows = 4096;
  using Page = absl::flat_hash_map<RowId, std::unique_ptr<Old>>;

  void SetAside(absl::Span<const RowId> rows) override;
  // Has the cache of a table on disk make room for so many more old rows.
  void Count(int64_t rows);
  std::unique_ptr<Old> Copy(RowId row) const;

  const std::shared_ptr<const Rows> rows_;
  absl::Mutex& mutex_;
  const RowId size_;
  const bool with_state_;
  RowId forgotten_ = 0;
  std::vector<Page> pages_;
  size_t unchecked_bytes_ = 0;
  int64_t cached_ = 0;  // What it has told the disk of.
  std::exception_ptr lost_;
};

}  // namespace carls
