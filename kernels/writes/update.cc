#include "kernels/writes/update.h"

#include <atomic>

#include "kernels/model/similarity.h"
#include "kernels/simd/prefetch.h"

namespace carls {
namespace {

// Some bits of a row's number.
struct Digit {
  static constexpr int kMostBits = 11;

  size_t values() const { return size_t{1} << bits; }
  size_t Of(RowId row) const { return row >> shift & (values() - 1); }

  int shift, bits;
};

// One pass of a stable radix sort. for_piece(piece, visit) calls visit(entry)
// on that piece's entries, in order. Returns how many there are in all.
template <class ForPiece>
size_t SortByDigit(Digit digit, size_t pieces, const ForPiece& for_piece,
                   SortedTerms::Entry* to, const Threads& threads) {
  using Entry = SortedTerms::Entry;
  // For each piece and value: how many entries, and then where they go.
  std::vector<uint32_t> places(pieces * digit.values());
  threads.For(pieces, 1, [&](size_t piece, size_t) {
    uint32_t own[1 << Digit::kMostBits];
    std::fill_n(own, digit.values(), 0);
    for_piece(piece,
              [&own, digit](Entry entry) { ++own[digit.Of(entry.row)]; });
    std::copy_n(own, digit.values(), &places[piece * digit.values()]);
  });
  uint32_t next = 0;
  for (size_t value = 0; value < digit.values(); ++value) {
    for (size_t at = value; at < places.size(); at += digit.values())
      next += std::exchange(places[at], next);
  }
  threads.For(pieces, 1, [&](size_t piece, size_t) {
    uint32_t own[1 << Digit::kMostBits];
    std::copy_n(&places[piece * digit.values()], digit.values(), own);
    for_piece(piece, [&own, digit, to](Entry entry) {
      Entry* const place = to + own[digit.Of(entry.row)]++;
      simd::PrefetchToWrite(place, simd::kCacheLine);
      *place = entry;
    });
  });
  return next;
}

// Far enough below the largest float32 that no rounding leads past it.
constexpr double kSafe = 1e37;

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
float Largest(absl::Span<const float> magnitudes) {
  return simd::MaxAbs(magnitudes.data(), magnitudes.size());
}

}  // namespace

SortedTerms::SortedTerms(absl::Span<const PlacedTerms> parts, size_t row_count,
                         const Threads& threads) {
  size_t total = 0;
  for (const auto& [vectors, terms, rows, counted] : parts) {
    for (size_t first = 0; first < terms.size(); first += kSourceTerms)
      sources_.push_back({vectors, &terms[first], &rows[first],
                          terms.subspan(first, kSourceTerms).size()});
    if (counted) counted_end_ = sources_.size() * kSourceTerms;
    total += terms.size();
  }
  if (sources_.size() >= UINT32_MAX / kSourceTerms) throw std::bad_alloc();

  constexpr size_t kLeastPieceTerms = 8192;
  const size_t pieces =
      std::clamp<size_t>(total / kLeastPieceTerms, 1, threads.count());
  // Few terms are not worth many counters.
  const int most_bits =
      std::clamp<int>(absl::bit_width(total), 4, Digit::kMostBits);
  const int bits = absl::bit_width(std::max<size_t>(row_count, 2) - 1);
  const int passes = CeilDiv(bits, most_bits);
  Digit digit = {0, static_cast<int>(CeilDiv(bits, passes))};
  room_ = Buffer<Entry>(std::min(passes, 2) * total);

  const auto given = [&](size_t piece, const auto visit) {
    for (const Source& source :
         PartOf(absl::MakeConstSpan(sources_), piece, pieces)) {
      uint32_t number = (&source - sources_.data()) * kSourceTerms;
      for (RowId row : absl::MakeSpan(source.rows, source.size)) {
        if (row != kNoRow) visit(Entry{row, number});
        ++number;
      }
    }
  };
  const auto so_far = [&](size_t piece, const auto visit) {
    for (Entry entry : PartOf(sorted_, piece, pieces)) visit(entry);
  };
  for (int pass = 0; pass < passes; ++pass, digit.shift += digit.bits) {
    Entry* const to = room_.data() + pass % 2 * total;
    sorted_ = {to, pass == 0 ? SortByDigit(digit, pieces, given, to, threads)
                             : SortByDigit(digit, pieces, so_far, to, threads)};
  }
}

// Makes batches, one at a time, in memory that stays in cache.
class Update::Batcher {
 public:
  explicit Batcher(const Update& update)
      : update_(update),
        vectors_(update.most_terms_),
        coefficients_(update.most_terms_),
        ends_(update.most_rows_ + 1),
        uses_(update.most_rows_),
        updates_(update.most_rows_) {}

  Batch Make(size_t number) {
    const SortedTerms& terms = update_.terms_;
    const size_t dim = update_.dim_, width = update_.width_,
                 start = update_.starts_[number];
    const auto entries =
        terms.entries().subspan(start, update_.starts_[number + 1] - start);
    const float** const vectors = vectors_.data();
    float* const coefficients = coefficients_.data();
    uint32_t* const ends = ends_.data();
    // No branch depends on where a row's terms end, which is hard to predict.
    size_t count = 0;
    int32_t least_vector = 0;
    RowId last = entries[0].row;
    for (const SortedTerms::Entry entry : entries)
      simd::PrefetchLine(&terms.TermOf(entry));
    for (size_t i = 0; i < entries.size(); ++i) {
      const Term term = terms.TermOf(entries[i]);
      least_vector = std::min(least_vector, term.vector);
      vectors[i] =
          terms.VectorsOf(entries[i]) + std::max(term.vector, 0) * width;
      coefficients[i] = term.coefficient;
      ends[count] = i;
      count += std::exchange(last, entries[i].row) != entries[i].row;
    }
    ends[count++] = entries.size();

    const RowStorage* const storage = update_.storage_;
    const uint32_t counted_end = terms.counted_end();
    // Rows with one term go first, so that their loops can be predicted.
    size_t single = 0, other = count;
    for (size_t r = 0, begin = 0; r < count; begin = ends[r++]) {
      const auto own = entries.subspan(begin, ends[r] - begin);
      const size_t is_single = own.size() == 1;
      other -= 1 - is_single;
      const size_t place = other + (-is_single & (single - other));
      single += is_single;
      simd::RowUpdate& update = updates_[place] =
          storage ? storage->UpdateOf(own[0].row) : simd::RowUpdate();
      update.vectors = vectors + begin;
      update.coefficients = coefficients + begin;
      uint32_t uses = update.term_count = own.size();
      while (uses > 0 && own[uses - 1].number >= counted_end) --uses;
      uses_[place] = uses;
      if (least_vector < 0) TakeRadial(own, begin, update);
      for (uint32_t t = 0; width > dim && t < update.term_count; ++t)
        update.bias += update.coefficients[t] * update.vectors[t][dim];
    }
    return {updates_.span().first(count), uses_.data()};
  }

 private:
  // Takes the terms without a vector out of those from `first` on.
  void TakeRadial(absl::Span<const SortedTerms::Entry> entries, size_t first,
                  simd::RowUpdate& update) {
    size_t kept = first;
    for (size_t i = 0; i < entries.size(); ++i) {
      const Term term = update_.terms_.TermOf(entries[i]);
      if (term.vector < 0) update.radial += term.coefficient;
      vectors_[kept] = vectors_[first + i];
      coefficients_[kept] = term.coefficient;
      kept += term.vector >= 0;
    }
    update.term_count = kept - first;
  }

  const Update& update_;
  Buffer<const float*> vectors_;
  Buffer<float> coefficients_;
  Buffer<uint32_t> ends_, uses_;
  Buffer<simd::RowUpdate> updates_;
};

Update::Update(const RowStorage* storage, size_t dim, size_t row_count,
               absl::Span<const PlacedTerms> terms, const Threads& threads)
    : storage_(storage),
      threads_(threads),
      dim_(dim),
      width_(dim + (storage && storage->has_bias())),
      terms_(terms, row_count, threads) {
  const absl::Span<const SortedTerms::Entry> entries = terms_.entries();
  most_rows_ = std::min(entries.size(), Grain(dim));
  for (size_t end = 0; end < entries.size(); starts_.push_back(end)) {
    end = std::min(end + most_rows_, entries.size());
    while (end < entries.size() && entries[end].row == entries[end - 1].row)
      ++end;
    most_terms_ = std::max(most_terms_, end - starts_.back());
  }

  const size_t most = std::min(entries.size(), row_count) + 1;
  lists_ = Buffer<RowId>(2 * most);
  RowId *rows = lists_.data(), *counted = rows + most, last = kNoRow;
  const uint32_t counted_end = terms_.counted_end();
  for (const auto [row, number] : entries) {
    simd::PrefetchToWrite(rows, 8 * simd::kCacheLine);
    simd::PrefetchToWrite(counted, 8 * simd::kCacheLine);
    const bool is_new = std::exchange(last, *rows = *counted = row) != row;
    rows += is_new;
    counted += is_new & (number < counted_end);
  }
  rows_ = absl::MakeSpan(lists_.data(), rows);
  counted_ = absl::MakeSpan(lists_.data() + most, counted);
}

void Update::ForBatches(absl::FunctionRef<void(size_t, Batch)> work) const {
  std::vector<Batcher> batchers;
  while (batchers.size() < std::min(threads_.count(), batch_count()))
    batchers.emplace_back(*this);
  std::atomic<size_t> next = 0;
  threads_.For(batchers.size(), 1, [&](size_t own, size_t) {
    for (size_t number; (number = next++) < batch_count();)
      work(number, batchers[own].Make(number));
  });
}

double Update::Norm() const {
  const auto norm_at = [this](float scale) {
    std::vector<double> sums(batch_count());
    ForBatches([&](size_t b, Batch batch) {
      sums[b] = simd::SumSquaredGradients(
          storage_ ? storage_->type() : ValueType::kFloat32,
          batch.updates.data(), batch.updates.size(), dim_, scale);
      for (size_t r = 0; width_ > dim_ && r < batch.updates.size(); ++r)
        sums[b] += std::pow(double{batch.updates[r].bias} * scale, 2);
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
  std::vector<float> values(batch_count()), states(batch_count());
  ForBatches([&](size_t b, Batch batch) {
    RowStorage copies = storage_->Like();
    std::vector<float> own_values, own_states;
    for (size_t first = 0; first < batch.updates.size(); first += kAtOnce) {
      const auto some = batch.updates.subspan(first, kAtOnce);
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

float Update::Apply(const simd::Descent& descent, Rows& rows) const {
  std::vector<float> largest(batch_count());
  ForBatches([&](size_t b, Batch batch) {
    largest[b] = rows.storage().Descend(descent, batch.updates);
    rows.Count(batch.updates, batch.uses);
  });
  return Largest(largest);
}

void Update::Report(const simd::Descent& descent, StepReport& report) const {
  const size_t count = StepReport::RowsOf(rows_.size(), dim_);
  report.gradients = Buffer<float>(count * dim_);
  report.updates = Buffer<float>(count * dim_);
  const Buffer<float> before(dim_), unit(dim_);
  RowStorage copy = storage_->Like();
  Batcher batcher(*this);
  Batch batch = {};
  for (size_t i = 0, made = 0, before_batch = 0; i < count; ++i) {
    const size_t chosen = i * rows_.size() / count;
    for (; chosen >= before_batch + batch.updates.size();
         batch = batcher.Make(made++))
      before_batch += batch.updates.size();
    const simd::RowUpdate& update = batch.updates[chosen - before_batch];
    float* gradient = &report.gradients[i * dim_];
    std::fill_n(gradient, dim_, 0.0f);
    for (uint32_t t = 0; t < update.term_count; ++t)
      simd::AddScaled(update.vectors[t], update.coefficients[t], dim_,
                      gradient);
    storage_->Read(update.number, before.data());
    ScaleRow(before.data(), dim_, {true}, unit.data());
    simd::AddScaled(unit.data(), update.radial, dim_, gradient);
    simd::Scale(gradient, descent.scale, dim_, gradient);
    storage_->Preview(descent, {&update, 1}, copy);
    copy.Read(0, &report.updates[i * dim_]);
    simd::AddScaled(before.data(), -1, dim_, &report.updates[i * dim_]);
  }
}

}  // namespace carls
