#include "kernels/rows/record_file.h"

#include "kernels/base/fingerprint.h"
#include "kernels/base/random.h"

namespace carls {
namespace {

constexpr size_t kSumBytes = sizeof(uint32_t), kBlock = DirectFile::kBlock;

// A disk writes larger pieces no faster, and a small cache cannot spare them.
size_t SegmentBytes(const Disk& disk, size_t record_bytes) {
  const size_t usual = disk.max_memory() < 64 << 20 ? kBlock : 256 << 10;
  return RoundUp(std::max(usual, 4 * (record_bytes + kSumBytes)), kBlock);
}

}  // namespace

RecordFile::RecordFile(std::shared_ptr<Disk> disk, size_t bytes, uint64_t seed)
    : disk_(std::move(disk)),
      bytes_(bytes),
      segment_bytes_(SegmentBytes(*disk_, bytes)),
      per_segment_(segment_bytes_ / (bytes + kSumBytes)),
      next_salt_(seed) {}

RecordFile::~RecordFile() { disk_->cached -= waiting_.size() * segment_bytes_; }

uint32_t RecordFile::Checksum(const char* record, uint64_t salt,
                              size_t slot) const {
  return Fingerprint({record, bytes_}) ^ Random::Forked(salt, slot);
}

uint32_t RecordFile::TakeSegment() {
  if (first_free_ == 0) {
    if ((segments_.size() + 1) * per_segment_ > kPlaces)
      Fail(Code::kResourceExhausted, "A table on disk has too many rows.");
    segments_.emplace_back();
    first_free_ = segments_.size() - 1;
  }
  ++in_use_;
  return std::exchange(first_free_, segments_[first_free_].next_free);
}

void RecordFile::Drop(uint32_t number) {
  --holds_;
  if (--segments_[number].holds > 0) return;
  segments_[number] = {0, std::exchange(first_free_, number), 0, {}, {}};
  --in_use_;
}

RecordFile::Place RecordFile::Append(absl::string_view first,
                                     absl::string_view second) {
  const std::lock_guard lock(mutex_);
  if (filled_ == per_segment_) {
    DirectFile::Bytes bytes = DirectFile::Allocate(segment_bytes_);
    std::fill_n(bytes.get(), segment_bytes_, 0);
    const uint32_t number = waiting_.emplace_back(TakeSegment());
    segments_[number] = {1,     0,  next_salt_++,
                         bytes, {}, (number - 1) * segment_bytes_};
    ++holds_;
    disk_->cached += segment_bytes_;
    filled_ = 0;
  }
  Segment& segment = segments_[waiting_.back()];
  char* const record = &segment.unwritten[filled_ * (bytes_ + kSumBytes)];
  absl::c_copy(second, absl::c_copy(first, record));
  const uint32_t sum = Checksum(record, segment.salt, filled_);
  std::memcpy(record + bytes_, &sum, kSumBytes);
  ++segment.holds, ++holds_, ++debt;
  return waiting_.back() * per_segment_ + filled_++;
}

void RecordFile::Flush(bool all) {
  const std::lock_guard one_at_a_time(flushing_);
  std::unique_lock lock(mutex_);
  if (all) filled_ = per_segment_;
  while (waiting_.size() > size_t{filled_ < per_segment_}) {
    Segment& segment = segments_[waiting_.front()];
    if (segment.holds > 1) {
      lock.unlock();
      if (!file_ || !file_->is_own() ||
          (disk_->serves_children && file_->is_forked()))
        file_ = DirectFile::Create(disk_->directory());
      file_->Write(segment.offset, {segment.unwritten.get(), segment_bytes_});
      lock.lock();
    }
    segment.file = file_;
    segment.unwritten.reset();
    disk_->cached -= segment_bytes_;
    Drop(waiting_.front());
    waiting_.pop_front();
  }
}

void RecordFile::Hold(absl::Span<const Place> places) {
  const std::lock_guard lock(mutex_);
  for (Place place : places) ++segments_[place / per_segment_].holds;
  holds_ += places.size();
}

void RecordFile::Release(Place place) {
  if (place == 0) return;
  const std::lock_guard lock(mutex_);
  Drop(place / per_segment_);
}

void RecordFile::Read(absl::Span<const Place> places, char* out) const {
  constexpr size_t kMostBytes = 2 << 20;
  const size_t stride = bytes_ + kSumBytes;
  const size_t room = std::min(places.size() * (stride + 2 * kBlock),
                               kMostBytes + segment_bytes_);
  const DirectFile::Bytes buffer = DirectFile::Allocate(room);
  struct Arriving {
    size_t number;
    const char* record;
    const Segment* segment;
  };
  for (size_t next = 0; next < places.size();) {
    std::vector<DirectFile::Read> reads;
    std::vector<Arriving> arriving;
    char* end = buffer.get();
    for (const std::lock_guard lock(mutex_);
         next < places.size() && reads.size() < DirectFile::kMostReads &&
         end < buffer.get() + kMostBytes;
         ++next) {
      const Segment& segment = segments_[places[next] / per_segment_];
      const size_t inside = places[next] % per_segment_ * stride;
      if (segment.unwritten) {
        std::copy_n(&segment.unwritten[inside], bytes_, out + next * bytes_);
        continue;
      }
      // Records in the same or the next block share a read.
      const uint64_t start = segment.offset + inside;
      if (reads.empty() || reads.back().file != segment.file.get() ||
          start - reads.back().offset >= reads.back().out.size() + kBlock)
        reads.push_back(
            {segment.file.get(), start / kBlock * kBlock, {end, 0}});
      DirectFile::Read& read = reads.back();
      char* const record = read.out.data() + (start - read.offset);
      end = std::max(
          end, read.out.data() + RoundUp(start + stride - read.offset, kBlock));
      read.out = absl::MakeSpan(read.out.data(), end);
      arriving.push_back({next, record, &segment});
    }
    DirectFile::ReadAll(reads);
    for (const auto [number, record, segment] : arriving) {
      const uint32_t sum =
          Checksum(record, segment->salt, places[number] % per_segment_);
      if (std::memcmp(record + bytes_, &sum, kSumBytes) != 0)
        segment->file->Reject("a row fails its checksum");
      std::copy_n(record, bytes_, out + number * bytes_);
    }
  }
}

void RecordFile::Mount(const std::shared_ptr<DirectFile>& file, uint64_t seed,
                       size_t records,
                       absl::FunctionRef<void(size_t, Place)> take) {
  const std::lock_guard lock(mutex_);
  for (size_t first = 0; first < records; first += per_segment_) {
    const uint32_t number = TakeSegment();
    const uint32_t count = std::min(per_segment_, records - first);
    segments_[number] = {count, 0, seed++, {}, file, BytesFor(first)};
    holds_ += count;
    for (size_t i = 0; i < count; ++i)
      take(first + i, number * per_segment_ + i);
  }
}

bool RecordFile::IsWasteful() const {
  const std::lock_guard lock(mutex_);
  return (in_use_ - 4) * static_cast<int64_t>(per_segment_) > 2 * holds_;
}

bool RecordFile::IsInSparseSegment(Place place) const {
  const std::lock_guard lock(mutex_);
  const Segment& segment = segments_[place / per_segment_];
  return segment.file && 3 * segment.holds < 2 * per_segment_;
}

}  // namespace carls
