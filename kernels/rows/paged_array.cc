#include "kernels/rows/paged_array.h"

#include <random>

#include "absl/cleanup/cleanup.h"
#include "kernels/rows/record_file.h"

namespace carls {

Backing::Backing(const std::shared_ptr<Disk>& disk, size_t item_bytes)
    : disk(*disk),
      file(std::make_shared<RecordFile>(
          disk, item_bytes, uint64_t{std::random_device()()} << 32)) {}

Pager::Pager(std::shared_ptr<Backing> backing, size_t first, size_t second)
    : backing_(std::move(backing)),
      frame_bytes_(first + second + sizeof(Frame)),
      parts_{ChunkedArray<char>(first), ChunkedArray<char>(second)} {
  static_assert(kFirstFrame == RecordFile::kPlaces);
  frames_.NeverMove();
  for (auto& part : parts_) part.NeverMove();
}

Pager::~Pager() { Trim(0); }

void Pager::Touch(Frame& frame, Access access) {
  if (access == Access::kWrite) file_.Release(std::exchange(frame.copy, 0));
  frame.heat += access == Access::kRead && frame.heat < 3;
}

void Pager::Admit(RowId item, const char* bytes, Access access) {
  const size_t frame = count_;
  if (frame == ~kFirstFrame) throw std::bad_alloc();
  frames_.Reserve(frame + 1);
  for (auto& part : parts_) {
    part.Reserve(frame + 1);
    if (bytes == nullptr) continue;
    std::copy_n(bytes, part.width(), part[frame]);
    bytes += part.width();
  }
  *frames_[frame] = {item, PlaceOf(item), access != Access::kScan};
  if (access == Access::kWrite) Touch(*frames_[frame], access);
  backing_->disk.cached += frame_bytes_;
  places_[item]->store(kFirstFrame + frame, std::memory_order_release);
  most_frames_ = std::max(most_frames_, ++count_);
}

void Pager::Fetch(absl::Span<const RowId> items, Access access,
                  std::optional<SharedLock>* lock) {
  constexpr size_t kAhead = 16;
  const auto has = [&](size_t item) { return item < size_; };
  std::unique_lock own(mutex_);
  std::vector<std::pair<uint32_t, RowId>> cold;
  std::vector<Frame*> found;
  for (size_t i = 0; i < items.size(); ++i) {
    if (i + kAhead < items.size() && has(items[i + kAhead]))
      __builtin_prefetch(places_[items[i + kAhead]]);
    if (!has(items[i])) continue;
    const uint32_t place = PlaceOf(items[i]);
    if (place == 0) {
      Admit(items[i], nullptr, access);
    } else if (place < kFirstFrame) {
      cold.emplace_back(place, items[i]);
    } else if (access == Access::kWrite || (lock && access == Access::kRead)) {
      __builtin_prefetch(found.emplace_back(frames_[place - kFirstFrame]));
    }
  }
  for (Frame* frame : found) Touch(*frame, access);
  if (cold.empty()) return;
  absl::c_sort(cold);
  cold.erase(std::unique(cold.begin(), cold.end()), cold.end());
  std::vector<uint32_t> places(cold.size());
  for (size_t i = 0; i < cold.size(); ++i) places[i] = cold[i].first;
  const size_t item_bytes = frame_bytes_ - sizeof(Frame);
  CheckMemory(2.0 * cold.size() * item_bytes, "Reading these rows");
  const Buffer<char> bytes(cold.size() * item_bytes);
  // While they are held, no other item can get these places.
  file_.Hold(places);
  const absl::Cleanup release = [&] {
    for (uint32_t place : places) file_.Release(place);
  };
  own.unlock();
  if (lock) lock->reset();
  file_.Read(places, bytes.data());
  if (lock) lock->emplace(backing_->mutex);
  own.lock();
  for (size_t i = 0; i < cold.size(); ++i) {
    if (const auto [place, item] = cold[i]; has(item) && PlaceOf(item) == place)
      Admit(item, &bytes[i * item_bytes], access);
  }
  own.unlock();
  // Other threads may have evicted or admitted some meanwhile.
  if (lock || access == Access::kWrite) Fetch(items, access);
}

void Pager::Reserve(size_t items) {
  places_.Reserve(items);
  if (items > size_) size_ = items;
}

void Pager::Clear(RowId item) {
  const uint32_t place = places_[item]->exchange(0, std::memory_order_relaxed);
  if (place < kFirstFrame) return file_.Release(place);
  const size_t frame = place - kFirstFrame, last = --count_;
  backing_->disk.cached -= frame_bytes_;
  file_.Release(frames_[frame]->copy);
  if (frame == last) return;
  *frames_[frame] = *frames_[last];
  for (auto& part : parts_) std::copy_n(part[last], part.width(), part[frame]);
  Put(frames_[frame]->item, place);
}

void Pager::Trim(size_t items) {
  while (size_ > items) Clear(--size_);
  places_.Trim(items);
}

void Pager::Move(Pager& source, RowId from, RowId to) {
  Clear(to);
  const uint32_t place = source.places_[from]->exchange(0);
  Put(to, place);
  if (place >= kFirstFrame) frames_[place - kFirstFrame]->item = to;
}

void Pager::Evict(size_t frame) {
  const auto part = [&](int p) {
    return BytesOf(parts_[p][frame], parts_[p].width());
  };
  Frame& own = *frames_[frame];
  const uint32_t place =
      own.copy ? std::exchange(own.copy, 0) : file_.Append(part(0), part(1));
  const RowId item = own.item;
  Clear(item);
  Put(item, place);
}

// A clock. Each array's hand moves by the same share, so they act as one.
bool Pager::Shed(bool only_unused) {
  if (count_ == 0) return false;
  bool more = !only_unused;
  // A disk that fails keeps the rows in memory, and writes then report it.
  const auto shed = [&] {
    const absl::MutexLock alone(backing_->mutex);
    for (size_t left = count_ / 128 + 1; left > 0 && count_ > 0; --left) {
      __builtin_prefetch(places_[frames_[(hand_ + 16) % count_]->item]);
      __builtin_prefetch(places_[frames_[count_ - 1 - 8 % count_]->item]);
      if (only_unused) {
        if (frames_[count_ - 1]->heat > 0) break;
        Evict(count_ - 1);
        more = true;
      } else if (uint8_t& heat = frames_[hand_ %= count_]->heat; heat > 0) {
        --heat, ++hand_;
      } else {
        Evict(hand_++);
      }
    }
    if (most_frames_ < count_ + count_ / 16 + (64 << 10) / frame_bytes_) return;
    frames_.ShrinkTo(most_frames_ = count_);
    for (auto& part : parts_) part.ShrinkTo(count_);
  };
  if (!Succeeds(shed)) return false;
  Succeeds([&] { file_.Flush(); });
  return more;
}

// Downwards, since an item that is removed takes the last one's place.
void Pager::Compact() {
  constexpr int64_t kItemsPerWrite = 4;
  const size_t at_once =
      CeilDiv(std::min<int64_t>(backing_->disk.max_memory() / 64, 4 << 20),
              frame_bytes_);
  for (int64_t left = kItemsPerWrite * file_.debt.exchange(0);
       left > 0 && file_.IsWasteful();) {
    backing_->disk.Settle();
    file_.Flush();
    std::vector<RowId> moving;
    std::optional<SharedLock> lock(std::in_place, backing_->mutex);
    if (size_ == 0) return;
    {
      const std::lock_guard own(mutex_);
      for (size_t i = 0; i < at_once && left-- > 0; ++i) {
        sweep_ = std::min(sweep_ - 1, size_ - 1);
        uint32_t place = PlaceOf(sweep_);
        if (place >= kFirstFrame) place = frames_[place - kFirstFrame]->copy;
        if (file_.IsInSparseSegment(place)) moving.push_back(sweep_);
      }
    }
    Fetch(moving, Access::kScan, &lock);
    Fetch(moving, Access::kWrite);
    file_.debt -= moving.size();
  }
}

PagedArray::Pin::Pin(const PagedArray& array, absl::Span<const RowId> items,
                     Access access) {
  if (!array.pager_) return;
  array.pager_->backing().disk.Settle();
  lock_.emplace(array.pager_->backing().mutex);
  array.pager_->Fetch(items, access, &lock_);
}

PagedArray::PagedArray(size_t first, size_t second,
                       std::shared_ptr<Backing> backing)
    : parts_{ChunkedArray<char>(first), ChunkedArray<char>(second)} {
  if (!backing) return;
  pager_ = std::make_shared<Pager>(backing, first, second);
  backing->disk.Enlist(pager_);
}

void PagedArray::Locate(absl::Span<const RowId> items,
                        const void** first) const {
  if (!pager_) return parts_[0].Locate(items, first);
  pager_->Fetch(items, Access::kRead);
  const auto any = absl::c_max_element(items);
  for (RowId item : items)
    *first++ = *any < 0 ? nullptr : pager_->At(item < 0 ? *any : item, 0);
}

void PagedArray::Reserve(size_t items) {
  if (pager_) return pager_->Reserve(items);
  for (auto& part : parts_) part.Reserve(items);
}

void PagedArray::Move(PagedArray& source, RowId from, RowId to) {
  if (pager_) return pager_->Move(*source.pager_, from, to);
  for (int p : {0, 1})
    std::copy_n(source.parts_[p][from], parts_[p].width(), parts_[p][to]);
}

void PagedArray::Trim(size_t items, bool wholly) {
  if (pager_) return pager_->Trim(items);
  for (auto& part : parts_) wholly ? part.ShrinkTo(items) : part.Trim(items);
}

}  // namespace carls
