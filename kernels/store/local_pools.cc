// LocalStore's reads of lists of rows, which it reduces without copying them.

#include "kernels/store/local_store.h"

namespace carls {
namespace {

// Calls body(begin, end) on runs of bags that are about equally much work.
template <class Body>
void ForBags(KeyLists bags, size_t dim, const Threads& threads,
             const Body& body) {
  const auto first_from = [&](size_t work) -> size_t {
    const int64_t* const starts = bags.starts.data();
    const auto is_before = [&](const int64_t& start) {
      return static_cast<size_t>(start + (&start - starts)) < work;
    };
    return std::partition_point(starts, bags.starts.end(), is_before) - starts;
  };
  // No sum depends on how they are divided, and long runs hide more misses.
  const size_t work = bags.keys.size() + bags.size();
  threads.For(work, std::max(2 * Grain(dim), work / (12 * threads.count())),
              [&](size_t begin, size_t end) {
                body(first_from(begin), first_from(end));
              });
}

// Calls visit(first bag, stretch) on the keys of bags [begin, end), in order.
// Writes each key's row to `found`, which has a place for every key.
template <class Visit>
void ForStretches(const LiveRows& rows, KeyLists bags, size_t begin, size_t end,
                  Unknown unknown, RowId* found, const Visit& visit) {
  // A stretch's rows stay in cache while its columns take turns.
  constexpr size_t kMostRows = 1024, kMostBytes = 256 << 10;
  const RowStorage& storage = rows->storage();
  const size_t most = std::clamp<size_t>(
      kMostBytes / storage.bytes(RowStorage::kValues), 8, kMostRows);
  // Stands in for the rows of unknown keys.
  RowStorage absent = storage.Like();
  Buffer<float> values;
  const void* stored[kMostRows];
  size_t bag = begin;
  for (size_t first = bags.starts[begin], last = bags.starts[end]; first < last;
       first += most) {
    const Keys keys = bags.keys.subspan(first, std::min(most, last - first));
    const RowId* own = found + first;
    const size_t missing = rows->FindInto(keys, found + first);
    storage.Locate({own, keys.size()}, stored);
    absent.Reserve(missing);
    for (size_t i = 0, place = 0; place < missing; ++i) {
      if (own[i] != kNoRow) continue;
      if (values.size() == 0) values = Buffer<float>(rows->dim());
      rows.Read(keys[i], kNoRow, unknown, false, values.data());
      absent.Write(RowStorage::kValues, place, values.span());
      stored[i] = absent.Stored(place++);
    }
    while (static_cast<size_t>(bags.starts[bag + 1]) <= first) ++bag;
    visit(bag, simd::BagStretch{storage.View(stored), nullptr, first,
                                keys.size(), &bags.starts[bag]});
  }
}

}  // namespace

void LocalStore::Do(calls::Pool& call, const Threads& threads) {
  const KeyLists bags = call.bags;
  absl::ReaderMutexLock lock(mutex_);
  call.known = {Buffer<RowId>(bags.keys.size()), rows_->numbering()};
  ForBags(bags, dim_, threads, [&](size_t begin, size_t end) {
    for (size_t bag = begin; bag < end; ++bag) {
      if (bags.starts[bag] == bags.starts[bag + 1])
        std::fill_n(&call.sums[bag * dim_], dim_, 0.0f);
    }
    ForStretches(rows_, bags, begin, end, call.unknown, call.known.rows.data(),
                 [&](size_t bag, simd::BagStretch stretch) {
                   if (!call.weights.empty())
                     stretch.weights = &call.weights[stretch.first];
                   simd::SumBags(stretch, &call.sums[bag * dim_]);
                 });
  });
}

void LocalStore::Do(const calls::BagDots& call, const Threads& threads) {
  const auto multiply = [&](size_t bag, simd::BagStretch stretch) {
    const size_t distance = simd::PrefetchDistance(dim_);
    const size_t bytes = dim_ * SizeOf(stretch.rows.type);
    for (size_t i = stretch.first, end = i + stretch.count; i < end; ++bag) {
      const size_t own = std::min<size_t>(call.bags.starts[bag + 1], end) - i;
      // A long bag fetches its own rows, and short ones those of later bags.
      const bool is_long = own > distance;
      for (size_t r = distance;
           !is_long && r < std::min(own + distance, end - i); ++r)
        simd::PrefetchRow(stretch.rows.rows[r], bytes);
      simd::Dots(&call.vectors[bag * width_], stretch.rows, own,
                 is_long ? end - i : 0, &call.products[i], nullptr);
      stretch.rows.rows += own;
      i += own;
    }
  };
  absl::ReaderMutexLock lock(mutex_);
  const Buffer<RowId> found(call.bags.keys.size());
  ForBags(call.bags, dim_, threads, [&](size_t begin, size_t end) {
    ForStretches(rows_, call.bags, begin, end, call.unknown, found.data(),
                 multiply);
  });
}

}  // namespace carls
