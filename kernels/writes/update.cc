#include "kernels/writes/update.h"

#include "kernels/model/row_map.h"
#include "kernels/model/similarity.h"

namespace carls {
namespace {

// Far enough below the largest float32 that no rounding leads past it.
constexpr double kSafe = 1e37;

struct Entry {
  const float* vector;  // Null for Term::kOwnDirection.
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
      visit(Entry{term.vector >= 0 ? part.vectors + term.vector * dim : nullptr,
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

// Magnitudes::ratio after a step. v falls by beta_2 at most, and gains its
// share of the gradient's square. The margin is for rounding.
double RatioAfter(const Optimizer& adam, double before) {
  constexpr double kMargin = 1.01;
  // Without an epsilon, squares that are too small for float32 would matter.
  if (adam.epsilon < 1e-12 || adam.beta_2 < 1e-3) return INFINITY;
  return std::max(before,
                  kMargin * (before * adam.beta_1 / std::sqrt(adam.beta_2) +
                             (1 - adam.beta_1) / std::sqrt(1 - adam.beta_2)));
}

// No value exceeds these after a step whose gradient is at most `gradient`.
Magnitudes BoundAfter(const simd::Descent& descent, Magnitudes before,
                      double gradient, size_t dim, ValueType type) {
  const Optimizer& optimizer = descent.optimizer;
  // FTRL divides by its accumulators, which have no lower bound.
  if (optimizer.rule == Optimizer::Rule::kFtrl) return {INFINITY, INFINITY};
  const double state = before.state + gradient + gradient * gradient * dim;
  double direction = gradient, ratio = 0;
  if (optimizer.rule == Optimizer::Rule::kAdam) {
    ratio = type == ValueType::kFloat16 ? RatioAfter(optimizer, before.ratio)
                                        : INFINITY;
    direction = std::min(state / optimizer.epsilon, ratio);
  } else if (optimizer.rule != Optimizer::Rule::kSgd) {
    // Adagrad's is at most √dim, unless the squares are too small for float32.
    constexpr double kUnsquarable = 1e-16;
    direction = 2 * std::sqrt(dim) +
                (optimizer.epsilon > 0 ? kUnsquarable / optimizer.epsilon : 0);
  }
  const double kept = std::max(1.0, descent.Decay() - 1.0);
  // The direction is a float too, before the rate multiplies it.
  if (direction >= kSafe) return {INFINITY, state, ratio};
  return {before.values * kept + optimizer.RateAt(descent.step) * direction,
          state, ratio};
}

// NaN, if one is that.
float Largest(const std::vector<float>& magnitudes) {
  return simd::MaxAbs(magnitudes.data(), magnitudes.size());
}

}  // namespace

Update::Update(const RowStorage* storage, size_t dim,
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
        if (entry.vector == nullptr) {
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
        if (entry.vector == nullptr) continue;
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
      sums[b] = simd::SumSquaredGradients(
          storage_ ? storage_->type() : ValueType::kFloat32, buckets_[b].data(),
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

std::optional<Magnitudes> Update::StateAfter(const simd::Descent& descent,
                                             Magnitudes before,
                                             double gradient_bound) const {
  const double largest = LargestOf(storage_->type());
  const Magnitudes bound =
      BoundAfter(descent, before, gradient_bound * std::abs(descent.scale),
                 dim_, storage_->type());
  if (gradient_bound < kSafe && bound.values < std::min(kSafe, largest / 2) &&
      bound.state < kSafe)
    return Magnitudes{0, bound.state, bound.ratio};
  const Magnitudes found = TryOnCopies(descent);
  if (!(found.values <= largest) || !std::isfinite(found.state))
    return std::nullopt;
  return Magnitudes{0, found.state, bound.ratio};
}

Magnitudes Update::TryOnCopies(const simd::Descent& descent) const {
  constexpr size_t kAtOnce = 16;
  std::vector<float> values(buckets_.size()), states(buckets_.size());
  threads_.For(buckets_.size(), 1, [&](size_t b, size_t) {
    RowStorage copies = storage_->Like();
    const absl::Span<const simd::RowUpdate> bucket = buckets_[b];
    std::vector<float> own_values, own_states;
    for (size_t first = 0; first < bucket.size(); first += kAtOnce) {
      const auto some = bucket.subspan(first, kAtOnce);
      own_values.push_back(storage_->Preview(descent, some, copies));
      for (absl::Span<char> piece :
           copies.MutableBytes(RowStorage::kState, 0, some.size()))
        own_states.push_back(
            simd::MaxAbs(reinterpret_cast<float*>(piece.data()),
                         piece.size() / sizeof(float)));
    }
    values[b] = Largest(own_values);
    states[b] = Largest(own_states);
  });
  return {Largest(values), Largest(states)};
}

float Update::Apply(const simd::Descent& descent, RowStorage& storage) const {
  std::vector<float> largest(buckets_.size());
  threads_.For(buckets_.size(), 1, [&](size_t bucket, size_t) {
    largest[bucket] = storage.Descend(descent, buckets_[bucket]);
  });
  return Largest(largest);
}

void Update::Report(const simd::Descent& descent, StepReport& report) const {
  std::vector<const simd::RowUpdate*> all;
  for (const auto& bucket : buckets_) {
    for (const simd::RowUpdate& update : bucket) all.push_back(&update);
  }
  const size_t count = StepReport::RowsOf(all.size(), dim_);
  report.gradients = Buffer<float>(count * dim_);
  report.updates = Buffer<float>(count * dim_);
  const Buffer<float> before(dim_), unit(dim_);
  RowStorage copy = storage_->Like();
  for (size_t i = 0; i < count; ++i) {
    const simd::RowUpdate& update = *all[i * all.size() / count];
    float* gradient = &report.gradients[i * dim_];
    simd::WeightedSum(update.vectors, update.coefficients, update.term_count,
                      dim_, gradient);
    storage_->Read(RowStorage::kValues, update.number, before.data());
    ScaleRow(before.data(), dim_, {true}, unit.data());
    simd::AddScaled(unit.data(), update.radial, dim_, gradient);
    simd::Scale(gradient, descent.scale, dim_, gradient);
    storage_->Preview(descent, {&update, 1}, copy);
    copy.Read(RowStorage::kValues, 0, &report.updates[i * dim_]);
    simd::AddScaled(before.data(), -1, dim_, &report.updates[i * dim_]);
  }
}

}  // namespace carls
