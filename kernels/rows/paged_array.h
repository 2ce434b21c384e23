// Arrays whose items may lie on disk.
#pragma once

#include <atomic>
#include <mutex>

#include "kernels/base/chunked_array.h"
#include "kernels/base/threads.h"
#include "kernels/model/keys.h"

namespace carls {

class Disk;
class RecordFile;

// The file of some arrays that hand items to each other, and their lock. Items
// enter memory while it is shared, and leave only while it is held alone.
struct Backing {
  Backing(const std::shared_ptr<Disk>& disk, size_t item_bytes);

  Disk& disk;
  const std::shared_ptr<RecordFile> file;
  absl::Mutex mutex;
};

enum class Access {
  kRead,
  kScan,  // Once, so the items are the first to leave memory again.
  kWrite,
};

// The part of a PagedArray with a disk: a cache of frames over a RecordFile.
// Unless a method says otherwise, its caller holds the backing's lock.
class Pager {
 public:
  Pager(std::shared_ptr<Backing> backing, size_t first, size_t second);
  ~Pager();

  Backing& backing() const { return *backing_; }
  int64_t cached_bytes() const { return count_ * frame_bytes_; }

  char* At(RowId item, int part) {
    if (PlaceOf(item) < kFirstFrame) Fetch({item}, Access::kRead);
    return parts_[part][PlaceOf(item) - kFirstFrame];
  }
  // See PagedArray. Given the caller's `lock`, it lets go of that while it
  // waits for the disk.
  void Fetch(absl::Span<const RowId> items, Access access,
             std::optional<SharedLock>* lock = nullptr);
  // New items are empty, and read as anything.
  void Reserve(size_t items);
  // These three need the array to themselves, and do not throw. The first gives
  // an empty item a place of the file that the caller has held.
  void Put(RowId item, uint32_t place) { *places_[item] = place; }
  void Trim(size_t items);
  // An item of another array must not have been read.
  void Move(Pager& source, RowId from, RowId to);

  // These two take the lock. The first evicts a few items, and tells whether
  // another call could do more.
  bool Shed(bool only_unused);
  // Has items leave the file's sparse segments, at the pace of its writes.
  void Compact();

 private:
  // An item's place is one of the file's, or this plus its frame.
  static constexpr uint32_t kFirstFrame = 0xe0000000;
  struct Frame {
    RowId item;
    uint32_t copy;  // Its place in the file, or 0 if it has changed since.
    uint8_t heat;   // How many more rounds of the hand it stays for.
  };

  uint32_t PlaceOf(RowId item) const {
    return places_[item]->load(std::memory_order_acquire);
  }
  void Touch(Frame& frame, Access access);
  // `bytes` are null for an empty item.
  void Admit(RowId item, const char* bytes, Access access);
  void Evict(size_t frame);
  void Clear(RowId item);

  const std::shared_ptr<Backing> backing_;
  RecordFile& file_ = *backing_->file;
  const size_t frame_bytes_;
  ChunkedArray<std::atomic<uint32_t>> places_;
  size_t size_ = 0;
  std::mutex mutex_;  // Among those who share the backing's.
  // The frames are dense, so a cache that shrinks gives memory back.
  ChunkedArray<Frame> frames_;
  ChunkedArray<char> parts_[2];
  std::atomic<size_t> count_ = 0;
  size_t most_frames_ = 0, hand_ = 0, sweep_ = 0;
};

// Items of two parts, which lie apart in memory. With a backing, a pointer is
// good while its lock is held, and an item on disk is read when it is asked
// for, which may fail. Not synchronised, but for reading.
class PagedArray {
 public:
  // Keeps these items in memory while it lives, and shares the backing's lock.
  // It first reads them together, without that. It may list kNoRow.
  class Pin {
   public:
    Pin(const PagedArray& array, absl::Span<const RowId> items, Access access);

   private:
    std::optional<SharedLock> lock_;
  };

  PagedArray(size_t first, size_t second, std::shared_ptr<Backing> backing);

  Pager* pager() const { return pager_.get(); }  // Null without a backing.
  const ChunkedArray<char>& in_memory(int part) const { return parts_[part]; }
  char* At(RowId item, int part) const {
    return pager_ ? pager_->At(item, part) : parts_[part][item];
  }
  // The first parts of many items. Those below 0 get any pointer.
  void Locate(absl::Span<const RowId> items, const void** first) const;
  // Reads the items together, for a caller with the lock. Before an item that
  // is not new is written, this or a Pin must have had it with kWrite.
  void Fetch(absl::Span<const RowId> items, Access access) const {
    if (pager_) pager_->Fetch(items, access);
  }

  void Reserve(size_t items);
  // `source` has the same backing and may be this. Its item is not used again.
  void Move(PagedArray& source, RowId from, RowId to);
  // Drops the later items, as ChunkedArray's Trim or, if `wholly`, ShrinkTo.
  void Trim(size_t items, bool wholly = false);

 private:
  ChunkedArray<char> parts_[2];
  std::shared_ptr<Pager> pager_;
};

}  // namespace carls
