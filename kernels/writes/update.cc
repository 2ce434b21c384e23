#include "kernels/writes/update.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/model/options.h"
#include "kernels/model/row_map.h"
#include "kernels/model/similarity.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

struct Entry {
  const float* vector;  // Null for Term::kOwnRow.
  float coefficient;
  RowId row;
};

// Its address stands for Term::kOwnDirection in an Entry.
constexpr float kRadial = 0;

// Consecutive terms, for one task.
struct Piece {
  template <class Visit>
  void ForEntries(size_t dim, const Visit& visit) const {
    for (size_t i = begin; i < end; ++i) {
      if (part.rows[i] == kNoRow) continue;
      const Term term = part.terms[i];
      visit(Entry{term.vector >= 0 ? part.vectors + term.vector * dim
                  : term.vector == Term::kOwnDirection ? &kRadial
                                                       : nullptr,
                  term.coefficient, part.rows[i]});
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

// No value exceeds these after a step whose gradient is at most `gradient`.
Magnitudes BoundAfter(const simd::Descent& descent, Magnitudes before,
                      double gradient, size_t dim) {
  const Optimizer& optimizer = descent.optimizer;
  const double state = before.state + gradient + gradient * gradient * dim;
  double direction = gradient;
  if (optimizer.rule == Optimizer::Rule::kAdam) {
    direction = state / optimizer.epsilon;
  } else if (optimizer.rule != Optimizer::Rule::kSgd) {
    // Adagrad's is at most √dim, unless the squares are too small for float32.
    constexpr double kUnsquarable = 1e-16;
    direction = 2 * std::sqrt(dim) +
                (optimizer.epsilon > 0 ? kUnsquarable / optimizer.epsilon : 0);
  }
  const double kept =
      std::max(1.0, optimizer.learning_rate * optimizer.weight_decay - 1.0);
  // The direction is a float too, before the rate multiplies it.
  return {before.values * kept +
              std::max(optimizer.RateAt(descent.step), 1.0f) * direction,
          state};
}

}  // namespace

Update::Update(RowStorage* storage, size_t dim,
               absl::Span<const PlacedTerms> terms, const Threads& threads)
    : storage_(storage), threads_(threads), dim_(dim) {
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
        if (number == updates.size())
          updates.push_back(storage ? storage->UpdateOf(entry.row)
                                    : simd::RowUpdate());
        if (entry.vector == nullptr)
          entry = {
              &kRadial,
              static_cast<float>(entry.coefficient * storage->Norm(entry.row)),
              entry.row};
        if (entry.vector == &kRadial) {
          updates[number].radial += entry.coefficient;
        } else {
          ++updates[number].term_count;
        }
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
        if (entry.vector == &kRadial) continue;
        const size_t place = places[entry.row]++;
        vectors_[place] = entry.vector;
        coefficients_[place] = entry.coefficient;
      }
      buckets_[b] = std::move(updates);
    }
  });
}

double Update::Norm() const {
  const auto norm_at = [this](float scale) {
    std::vector<double> sums(buckets_.size());
    threads_.For(buckets_.size(), 1, [&](size_t b, size_t) {
      sums[b] = simd::SumSquaredGradients(buckets_[b].data(),
                                          buckets_[b].size(), dim_, scale);
    });
    return std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.0)) / scale;
  };
  // Where the squares leave float32's range, a power of two brings them back.
  const double norm = norm_at(1);
  return std::isinf(norm) ? norm_at(0x1p-80f)
         : norm < 1e-10   ? norm_at(0x1p80f)
                          : norm;
}

std::optional<Magnitudes> Update::MagnitudesAfter(const simd::Descent& descent,
                                                  Magnitudes before,
                                                  double gradient_bound) const {
  constexpr double kSafe = 1e37;
  const Magnitudes bound = BoundAfter(
      descent, before, gradient_bound * std::abs(descent.scale), dim_);
  if (gradient_bound < kSafe && bound.values < kSafe && bound.state < kSafe)
    return bound;
  const Magnitudes found = TryOnCopies(descent);
  if (!std::isfinite(found.values + found.state)) return std::nullopt;
  before.Cover(found);
  return before;
}

// Sums stand in for maxima, as they keep a NaN.
Magnitudes Update::TryOnCopies(const simd::Descent& descent) const {
  std::vector<Magnitudes> sums(buckets_.size());
  threads_.For(buckets_.size(), 1, [&](size_t bucket, size_t) {
    const Buffer<float> values(dim_),
        state(descent.optimizer.StateFloats(dim_));
    for (const simd::RowUpdate& update : buckets_[bucket]) {
      storage_->Preview(descent, update, values.data(), state.data());
      sums[bucket].values += simd::MaxAbs(values.data(), dim_);
      sums[bucket].state += simd::MaxAbs(state.data(), state.size());
    }
  });
  return std::accumulate(
      sums.begin(), sums.end(), Magnitudes(), [](Magnitudes a, Magnitudes b) {
        return Magnitudes{a.values + b.values, a.state + b.state};
      });
}

void Update::Apply(const simd::Descent& descent) const {
  threads_.For(buckets_.size(), 1, [&](size_t bucket, size_t) {
    storage_->Descend(descent, buckets_[bucket]);
  });
}

void Update::Report(const simd::Descent& descent, StepReport& report) const {
  std::vector<const simd::RowUpdate*> all;
  for (const auto& bucket : buckets_) {
    for (const simd::RowUpdate& update : bucket) all.push_back(&update);
  }
  const size_t count = StepReport::RowsOf(all.size(), dim_);
  report.gradients = Buffer<float>(count * dim_);
  report.updates = Buffer<float>(count * dim_);
  const Buffer<float> state(descent.optimizer.StateFloats(dim_)), before(dim_),
      unit(dim_);
  for (size_t i = 0; i < count; ++i) {
    const simd::RowUpdate& update = *all[i * all.size() / count];
    float* gradient = &report.gradients[i * dim_];
    simd::WeightedSum(update.vectors, update.coefficients, update.term_count,
                      dim_, gradient);
    storage_->ReadValues(update, before.data());
    ScaleRow(before.data(), dim_, {true}, unit.data());
    simd::AddScaled(unit.data(), update.radial, dim_, gradient);
    simd::Scale(gradient, descent.scale, dim_, gradient);
    storage_->Preview(descent, update, &report.updates[i * dim_], state.data());
    simd::AddScaled(before.data(), -1, dim_, &report.updates[i * dim_]);
  }
}

}  // namespace carls
