// LocalStore's reads of lists of rows, which it reduces without copying them.

#include "kernels/store/local_store.h"

namespace carls {
namespace {

// The rows are used soon after they were asked for, while later ones are on
// their way.
constexpr size_t kRunRows = 32;

// Some consecutive keys of one bag.
struct BagRun {
  size_t bag;
  size_t first_key;
  size_t count;
  simd::StoredRows rows;
  const RowId* numbers;
};

// Calls body(begin, end) on runs of bags that are about equally much work.
template <class Body>
void ForBags(KeyLists bags, size_t dim, const Threads& threads,
             const Body& body) {
  const auto first_from = [&](size_t work) -> size_t {
    return std::partition_point(
               bags.starts.begin(), bags.starts.end(),
               [&](const int64_t& start) {
                 return static_cast<size_t>(
                            start + (&start - bags.starts.data())) < work;
               }) -
           bags.starts.begin();
  };
  // No sum depends on how they are divided, and long runs hide more misses.
  const size_t work = bags.keys.size() + bags.size();
  threads.For(work, std::max(2 * Grain(dim), work / (12 * threads.count())),
              [&](size_t begin, size_t end) {
                body(first_from(begin), first_from(end));
              });
}

// Calls visit(BagRun) on the keys of bags [begin, end), in order.
template <class Visit>
void ForRuns(const LiveRows& rows, KeyLists bags, size_t begin, size_t end,
             Unknown unknown, const Visit& visit) {
  const RowStorage& storage = rows->storage();
  const Keys keys = bags.keys.subspan(bags.starts[begin],
                                      bags.starts[end] - bags.starts[begin]);
  // Stands in for the rows of unknown keys.
  RowStorage absent = storage.Like();
  Buffer<float> values;
  const auto read_unknown = [&](Key key, RowId place) {
    if (values.size() == 0) {
      values = Buffer<float>(rows->dim());
      absent.Reserve(std::min(kRunRows, keys.size()));
    }
    rows.Read(key, kNoRow, unknown, values.data());
    absent.Write(RowStorage::kValues, place, values.span());
    return absent.Stored(place);
  };

  const void* found[kRunRows];
  RowId numbers[kRunRows];
  size_t bag = begin, done = bags.starts[begin];
  const auto use = [&](size_t count) {
    for (size_t i = 0, own; i < count; i += own, done += own) {
      while (static_cast<size_t>(bags.starts[bag + 1]) <= done) ++bag;
      own = std::min(count - i, bags.starts[bag + 1] - done);
      visit(BagRun{bag, done, own, storage.View(found + i), numbers + i});
    }
  };
  rows->Find(
      keys, [&](RowId row) { storage.Prefetch(row); },
      [&](size_t i, RowId row) {
        numbers[i % kRunRows] = row;
        found[i % kRunRows] = row != kNoRow
                                  ? storage.Stored(row)
                                  : read_unknown(keys[i], i % kRunRows);
        if ((i + 1) % kRunRows == 0) use(kRunRows);
      });
  use(keys.size() % kRunRows);
}

}  // namespace

absl::Status LocalStore::Do(calls::Pool& call, const Threads& threads) {
  std::array<float, kRunRows> ones;
  ones.fill(1);
  float* const sums = call.sums.data();
  absl::ReaderMutexLock lock(mutex_);
  call.known = {Buffer<RowId>(call.bags.keys.size()), rows_->numbering()};
  ForBags(call.bags, dim_, threads, [&](size_t begin, size_t end) {
    std::fill(sums + begin * dim_, sums + end * dim_, 0.0f);
    ForRuns(rows_, call.bags, begin, end, call.unknown, [&](const BagRun& run) {
      simd::AddWeightedSum(
          run.rows,
          call.weights.empty() ? ones.data() : &call.weights[run.first_key],
          run.count, sums + run.bag * dim_);
      std::copy_n(run.numbers, run.count, &call.known.rows[run.first_key]);
    });
  });
  return absl::OkStatus();
}

absl::Status LocalStore::Do(const calls::BagDots& call,
                            const Threads& threads) {
  absl::ReaderMutexLock lock(mutex_);
  ForBags(call.bags, dim_, threads, [&](size_t begin, size_t end) {
    ForRuns(rows_, call.bags, begin, end, call.unknown, [&](const BagRun& run) {
      simd::StoredDots(&call.vectors[run.bag * dim_], run.rows, run.count, 0,
                       &call.products[run.first_key]);
    });
  });
  return absl::OkStatus();
}

}  // namespace carls
