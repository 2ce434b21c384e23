#include "kernels/table/update.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/simd/vectors.h"
#include "kernels/table/row_map.h"

namespace carls {
namespace {

struct Entry {
  const float* vector;
  float coefficient;
  RowId row;
};

// Consecutive terms, for one task.
struct Piece {
  template <class Visit>
  void ForEntries(size_t dim, const Visit& visit) const {
    for (size_t i = begin; i < end; ++i) {
      if (part.rows[i] == kNoRow) continue;
      const Term term = part.terms[i];
      visit(Entry{part.vectors + term.vector * dim, term.coefficient,
                  part.rows[i]});
    }
  }

  const PlacedTerms& part;
  size_t begin;
  size_t end;
};

// Spreads the terms over buckets by their rows, keeping their order. Fills
// `starts`, which has a place more than there are buckets.
Buffer<Entry> SortByBucket(absl::Span<const PlacedTerms> terms, size_t dim,
                           absl::Span<size_t> starts, const Threads& threads) {
  constexpr size_t kPieceTerms = 8192;
  const uint64_t buckets = starts.size() - 1;
  const auto bucket_of = [&](RowId row) {
    return static_cast<uint32_t>(row) * 0x85ebca6bu * buckets >> 32;
  };
  std::vector<Piece> pieces;
  size_t total = 0;
  for (const PlacedTerms& part : terms) {
    const size_t size = part.terms.size();
    for (size_t begin = 0; begin < size; begin += kPieceTerms)
      pieces.push_back({part, begin, std::min(size, begin + kPieceTerms)});
    total += size;
  }
  // For each piece and bucket: how many entries, and then where they go.
  std::vector<size_t> places(pieces.size() * buckets);
  const auto for_entries = [&](const auto& visit) {
    threads.For(pieces.size(), total < 2 * kPieceTerms ? total + 1 : 1,
                [&](size_t begin, size_t end) {
                  for (size_t p = begin; p < end; ++p) {
                    size_t* own = &places[p * buckets];
                    pieces[p].ForEntries(dim, [&](Entry entry) {
                      visit(entry, own[bucket_of(entry.row)]);
                    });
                  }
                });
  };
  for_entries([](Entry, size_t& count) { ++count; });
  size_t next = 0;
  for (size_t b = 0; b < buckets; starts[++b] = next) {
    for (size_t p = 0; p < pieces.size(); ++p)
      next += std::exchange(places[p * buckets + b], next);
  }
  Buffer<Entry> entries(next);
  for_entries([&](Entry entry, size_t& place) { entries[place++] = entry; });
  return entries;
}

}  // namespace

Update::Update(Rows& rows, const Optimizer& optimizer,
               absl::Span<const PlacedTerms> terms, const Threads& threads)
    : optimizer_(optimizer), threads_(threads), dim_(rows.dim()) {
  size_t total = 0;
  for (const PlacedTerms& part : terms) total += part.terms.size();
  const size_t bucket_count =
      std::clamp<size_t>(total / Grain(2 * dim_), 1, 64);

  // Two stable counting sorts: by bucket, then by row within each.
  std::vector<size_t> starts(bucket_count + 1);
  const Buffer<Entry> entries =
      SortByBucket(terms, dim_, absl::MakeSpan(starts), threads);
  vectors_ = Buffer<const float*>(entries.size());
  coefficients_ = Buffer<float>(entries.size());
  buckets_.resize(bucket_count);
  threads.For(bucket_count, 2, [&](size_t begin, size_t end) {
    RowMap numbers;
    std::vector<size_t> places;
    for (size_t b = begin; b < end; ++b) {
      const auto bucket =
          entries.span().subspan(starts[b], starts[b + 1] - starts[b]);
      std::vector<simd::RowUpdate> updates;
      updates.reserve(bucket.size());
      numbers.Reset(bucket.size());
      for (Entry& entry : bucket) {
        const size_t number = numbers.Number(entry.row);
        if (number == updates.size()) {
          updates.push_back({rows.values(entry.row), rows.slots(entry.row),
                             nullptr, nullptr, 0});
        }
        ++updates[number].term_count;
        entry.row = number;
      }
      places.resize(updates.size());
      for (size_t i = 0, place = starts[b]; i < updates.size();
           place += updates[i++].term_count) {
        places[i] = place;
        updates[i].vectors = &vectors_[place];
        updates[i].coefficients = &coefficients_[place];
      }
      for (const Entry& entry : bucket) {
        const size_t place = places[entry.row]++;
        vectors_[place] = entry.vector;
        coefficients_[place] = entry.coefficient;
      }
      buckets_[b] = std::move(updates);
    }
  });
}

std::optional<Magnitudes> Update::Forecast(Magnitudes before,
                                           double gradient_bound) const {
  constexpr double kSafe = 1e37;
  // Adagrad moves a value by about the learning rate at most.
  const Magnitudes bound = {
      before.values + optimizer_.learning_rate * std::max(gradient_bound, 4.0),
      before.slots + gradient_bound * gradient_bound};
  if (bound.values < kSafe && bound.slots < kSafe) return bound;
  const Magnitudes found = Rehearse();
  if (!std::isfinite(found.values + found.slots)) return std::nullopt;
  return Magnitudes{std::max(before.values, found.values),
                    std::max(before.slots, found.slots)};
}

// Updates copies of the rows. Sums stand in for maxima, as they keep a NaN.
Magnitudes Update::Rehearse() const {
  const size_t slot_floats = optimizer_.SlotFloats(dim_);
  std::vector<Magnitudes> sums(buckets_.size());
  threads_.For(buckets_.size(), 1, [&](size_t bucket, size_t) {
    const Buffer<float> values(dim_), slots(slot_floats);
    for (simd::RowUpdate update : buckets_[bucket]) {
      std::copy_n(update.values, dim_, values.data());
      std::copy_n(update.slots, slot_floats, slots.data());
      update.values = values.data();
      update.slots = slots.data();
      simd::UpdateRows(optimizer_, &update, 1, dim_);
      sums[bucket].values += simd::MaxAbs(values.data(), dim_);
      sums[bucket].slots += simd::MaxAbs(slots.data(), slot_floats);
    }
  });
  return std::accumulate(
      sums.begin(), sums.end(), Magnitudes(), [](Magnitudes a, Magnitudes b) {
        return Magnitudes{a.values + b.values, a.slots + b.slots};
      });
}

void Update::Apply() const {
  threads_.For(buckets_.size(), 1, [&](size_t bucket, size_t) {
    simd::UpdateRows(optimizer_, buckets_[bucket].data(),
                     buckets_[bucket].size(), dim_);
  });
}

}  // namespace carls
