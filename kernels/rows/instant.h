#ifndef CARLS_KERNELS_ROWS_INSTANT_H_
#define CARLS_KERNELS_ROWS_INSTANT_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/memory.h"
#include "kernels/base/shared_lock.h"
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
    std::unique_ptr<float[]> floats;  // The values, then any state.
  };

  // Keeps writers out, so make one for each short piece of work, and start no
  // parallel loop meanwhile. What it returns is good while it lives. Throws
  // std::bad_alloc if the old rows did not fit in memory.
  class Reader {
   public:
    explicit Reader(const Instant& instant);

    const float* Row(RowId row) const {
      const Old* old = instant_.OldOf(row);
      return old ? old->floats.get() : live_.Row(row);
    }
    // As RowStorage::Reader's, but good until the next call.
    const float* Run(RowId first, size_t& count);
    void Prefetch(RowId row) const {
      if (!instant_.OldOf(row)) instant_.rows_->storage().Prefetch(row);
    }
    void Read(RowStorage::Part part, RowId row, float* to) const;

   private:
    const SharedLock lock_;
    const Instant& instant_;
    const RowStorage::Reader live_;
    Buffer<float> run_;
  };

  // Writers of `rows` hold `mutex`, and the caller shares it.
  Instant(std::shared_ptr<const Rows> rows, absl::Mutex& mutex,
          bool with_state = false);
  ~Instant();

  size_t dim() const { return rows_->dim(); }
  size_t state_floats() const { return state_floats_; }
  RowId size() const { return size_; }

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
  std::unique_ptr<Old> Copy(RowId row) const;

  const std::shared_ptr<const Rows> rows_;
  absl::Mutex& mutex_;
  const RowId size_;
  const size_t state_floats_;
  RowId forgotten_ = 0;
  std::vector<Page> pages_;
  size_t unchecked_bytes_ = 0;
  bool lost_ = false;
};

}  // namespace carls

#endif  // CARLS_KERNELS_ROWS_INSTANT_H_
