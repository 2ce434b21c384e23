#pragma once

#include <deque>
#include <mutex>

#include "kernels/base/direct_file.h"
#include "kernels/rows/budget.h"

namespace carls {

// Checksummed records of one size, on disk. None is ever changed: new ones fill
// a segment in memory, which is written whole, and a segment is used again once
// nobody holds any of its records. Safe to call from many threads.
class RecordFile {
 public:
  // Of a record. All are below kPlaces, and 0 is none.
  using Place = uint32_t;
  static constexpr Place kPlaces = 0xe0000000;

  // New files with one seed and the same records have the same bytes.
  RecordFile(std::shared_ptr<Disk> disk, size_t bytes, uint64_t seed);
  ~RecordFile();

  Disk& disk() const { return *disk_; }
  // Of a file with so many records.
  uint64_t BytesFor(size_t records) const {
    return CeilDiv(records, per_segment_) * segment_bytes_;
  }

  // The caller holds the place. It waits for no disk, and Flush writes it.
  Place Append(absl::string_view first, absl::string_view second);
  // Writes the full segments, or with `all` the last too. What fails to be
  // written stays in memory, to be read and to be tried again.
  void Flush(bool all = false);
  // These two do not throw.
  void Hold(absl::Span<const Place> places);
  void Release(Place place);
  // Copies the records at these rising places, which the caller holds.
  void Read(absl::Span<const Place> places, char* out) const;

  // What Flush has written to.
  const std::shared_ptr<DirectFile>& file() const { return file_; }
  // Takes in such a file of another RecordFile, which has released nothing,
  // and passes each record's place on in order. It reads none of them.
  void Mount(const std::shared_ptr<DirectFile>& file, uint64_t seed,
             size_t records, absl::FunctionRef<void(size_t, Place)> take);

  // Whether the segments in use are less than half full.
  bool IsWasteful() const;
  bool IsInSparseSegment(Place place) const;
  // It counts the records appended. Compaction takes off what it has paid for.
  std::atomic<int64_t> debt = 0;

 private:
  struct Segment {
    // Its records' holders. Until it is written, it holds itself.
    uint32_t holds = 0;
    uint32_t next_free = 0;
    // Differs for each filling, so that an earlier one fails its checksums.
    uint64_t salt = 0;
    DirectFile::Bytes unwritten;
    std::shared_ptr<DirectFile> file;
    uint64_t offset = 0;
  };

  uint32_t Checksum(const char* record, uint64_t salt, size_t slot) const;
  // These two need the lock.
  uint32_t TakeSegment();
  void Drop(uint32_t segment);

  const std::shared_ptr<Disk> disk_;
  const size_t bytes_, segment_bytes_, per_segment_;
  std::mutex flushing_;
  std::shared_ptr<DirectFile> file_;
  mutable std::mutex mutex_;  // Guards all that follows.
  uint64_t next_salt_;
  std::deque<Segment> segments_{1};  // The first is never used.
  // Those to be written. The last has `filled_` records.
  std::deque<uint32_t> waiting_;
  size_t filled_ = per_segment_;
  uint32_t first_free_ = 0;
  int64_t in_use_ = 0, holds_ = 0;
};

}  // namespace carls
