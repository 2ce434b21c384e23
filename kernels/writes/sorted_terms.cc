#include "kernels/writes/sorted_terms.h"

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

}  // namespace carls
