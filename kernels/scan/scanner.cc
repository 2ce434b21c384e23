#include "kernels/scan/scanner.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <optional>

#include "kernels/simd/vectors.h"

namespace carls {
namespace {

// The costs of scoring a row: out of order, in cache, and for reading it in
// order.
constexpr double kScatteredCost = 32, kCachedCost = 4, kStreamedCost = 12;

// For more exact queries, the coarse codes let too many rows pass.
constexpr size_t kMostCoarseQueries = 4;
// As they do if a query wants more than one row of so many.
constexpr size_t kLeastCoarseRowsPerResult = 64;
// Rounding errors point every way, so their product with a query is normal. A
// scanner that is not exact allows for so many of its deviations.
constexpr float kRoundingDeviations = 2.75;

// What float32 may lose of a score below its least normal value.
double UnderflowSlack(size_t dim) { return dim * double{FLT_TRUE_MIN}; }

}  // namespace

Scanner::Scanner(const Ranking& ranking, Queries queries,
                 const Threads& threads, bool exact)
    : ranking_(ranking),
      queries_(queries),
      threads_(threads),
      exact_(exact),
      scratch_(simd::ScratchBytes(ranking.rows.dim())),
      reached_(simd::kMostReports * queries.size()),
      all_(queries.size()),
      // What well-coded rows need, too.
      least_regret_(-kScatteredCost * (8 * ranking.k + 256) * queries.size()) {
  regret_ = coarse_regret_ = least_regret_;
  std::iota(all_.begin(), all_.end(), 0);
  shortlists_.reserve(queries.size());
  for (const Query* query : queries) shortlists_.emplace_back(ranking, *query);
}

bool Scanner::IsInReach(size_t query, const Band& band, float reach) const {
  const size_t dim = ranking_.rows.dim();
  const double most = queries_[query]->norm * band.unit * reach *
                          (1 + 2 * simd::RoundingSlack(dim)) +
                      UnderflowSlack(dim) +
                      queries_[query]->bias_weight * band.top_bias;
  return ranking_.cosine ||
         most >= std::min(shortlists_[query].threshold(), FLT_MAX);
}

void Scanner::Aim(const Visit& visit) {
  const size_t dim = ranking_.rows.dim();
  const Band& band = *visit.cell->band;
  const float reach = band.reaches[visit.cell->number];
  const double per_unit = 1 / band.unit;
  targets_.clear();
  aimed_.clear();
  for (uint32_t q : visit.queries) {
    if (!IsInReach(q, band, reach)) continue;
    const double shift =
        band.centred ? framed_[q].centre_product * per_unit : 0;
    simd::Target target = {&framed_[q].coded, &shortlists_[q].waiting(),
                           shortlists_[q].threshold(),
                           simd::RoundingSlack(dim)};
    if (ranking_.cosine) {
      target.shift = shift;
    } else {
      target.margin = target.margin * reach * queries_[q]->norm + shift +
                      UnderflowSlack(dim) * per_unit;
    }
    target.bias_weight =
        queries_[q]->bias_weight * (ranking_.cosine ? 1 : per_unit);
    // The bounds could overflow, so all rows are scored from here on.
    if (target.bias_weight > 1e10) regret_ = HUGE_VAL;
    targets_.push_back(target);
    aimed_.push_back(q);
  }
}

simd::Screen Scanner::ScreenFor(const Band& band, bool coarse) const {
  const size_t dim = ranking_.rows.dim();
  const bool cosine = ranking_.cosine;
  const float likely = kRoundingDeviations / std::sqrt(1.0f * dim);
  return {dim,
          cosine,
          targets_.data(),
          targets_.size(),
          scratch_.data(),
          cosine ? 1 : band.unit,
          (cosine && band.centred) || ranking_.temperature > 0,
          coarse,
          coarse && !exact_ ? std::min(likely, 1.0f) : 1,
          reached_.data(),
          ranking_.temperature > 0};
}

size_t Scanner::ScreenCodes(const Band& band, const simd::Tile& tile,
                            const simd::Tile& next) {
  const size_t rows = ranking_.rows.size();
  if (exact_ && (aimed_.size() > kMostCoarseQueries ||
                 rows < kLeastCoarseRowsPerResult * ranking_.k))
    return simd::ScreenTile(ScreenFor(band, false), tile, next);
  // Without a threshold, all rows pass either way.
  const auto passed = [&] {
    double count = 0;
    for (const simd::Target& target : targets_)
      count += target.threshold > -INFINITY ? target.candidates->count : 0;
    return count;
  };
  const double dim = ranking_.rows.dim();
  // Many of the rows that pass are ruled out later, before they are scored.
  const double passing_cost = (64 + dim) / 4;
  const double saved = tile.rows * dim / 25, before = passed();
  const bool coarse = coarse_regret_ <= 0;
  const size_t reached = simd::ScreenTile(ScreenFor(band, coarse), tile, next);
  coarse_regret_ +=
      coarse ? (passed() - before) * passing_cost - saved : -saved / 8;
  coarse_regret_ = std::max(coarse_regret_, least_regret_);
  return reached;
}

bool Scanner::Notices(const Cells& cells, size_t query, RowId row,
                      float threshold) {
  const Cell& cell = cells.CellOf(row);
  EncodeQueries(cells.frame());
  Aim({&cell, 0, 0, all().subspan(query, 1)});
  if (aimed_.empty()) return false;
  RowId rows[simd::kBlockRows];
  float bounds[simd::kBlockRows];
  simd::Candidates found = {rows, bounds, 0};
  targets_[0].candidates = &found;
  targets_[0].threshold = threshold;
  const auto pin = cells.Pin({cells.BlockWith(row)});
  simd::ScreenTile(ScreenFor(*cell.band, true), cells.TileEndingWith(row), {});
  return found.count > 0 && rows[found.count - 1] == row;
}

void Scanner::Screen(const Band& band, const simd::Tile& tile,
                     const simd::Tile& next) {
  const double in_order =
      tile.rows * (kStreamedCost + kCachedCost * aimed_.size());
  work_ += tile.rows * (kReadingCost + aimed_.size());
  size_t reached = aimed_.size();
  if (regret_ > 0) {
    std::iota(reached_.data(), reached_.data() + reached, 0);
    RowId rows[simd::kMostTileRows];
    size_t count = 0;
    for (size_t i = 0; i < tile.rows; ++i)
      count += !ranking_.IsOutdated(rows[count] = tile.id(i));
    Score({rows, count}, aimed_);
    regret_ -= in_order / 8;
  } else {
    reached = ScreenCodes(band, tile, next);
    // A shortlist scores its rows in bursts, which good tiles must save up for.
    constexpr double kBursts = 16;
    regret_ = std::max(regret_ - in_order, kBursts * least_regret_);
  }
  for (uint32_t t : reached_.span().first(reached)) {
    Shortlist& shortlist = shortlists_[aimed_[t]];
    regret_ += kScatteredCost * shortlist.Review();
    targets_[t].threshold = shortlist.threshold();
  }
}

void Scanner::EncodeQueries(const Frame& frame) {
  const size_t dim = ranking_.rows.dim();
  for (size_t q = framed_.size(); q < queries_.size(); ++q) {
    std::vector<float> values = queries_[q]->values;
    const double product =
        simd::WideDot(values.data(), frame.centre.data(), frame.centre.size());
    for (size_t d = 0; d < frame.stretch.size(); ++d)
      values[d] *= frame.stretch[d];
    framed_.push_back({simd::EncodeQuery(values.data(), dim), product});
  }
}

void Scanner::Scan(const Cells& cells, absl::Span<const Visit> visits) {
  if (!cells.is_paged()) return ScanInMemory(cells, visits);
  constexpr uint32_t kMostRows = 1024 * simd::kBlockRows;
  std::vector<Visit> some;
  std::vector<RowId> blocks;
  const auto scan_some = [&] {
    const auto pin = cells.Pin(blocks, exact_ ? Access::kScan : Access::kRead);
    ScanInMemory(cells, some);
    some.clear();
    blocks.clear();
  };
  for (const auto& [cell, begin, end, queries] : visits) {
    const auto reaches = [&, &own = *cell](uint32_t q) {
      return IsInReach(q, *own.band, own.band->reaches[own.number]);
    };
    for (uint32_t first = begin;
         first < end && absl::c_any_of(queries, reaches); first += kMostRows) {
      some.push_back({cell, first, std::min(end, first + kMostRows), queries});
      absl::c_copy(Cells::BlocksOf(*cell, first, some.back().end - first),
                   std::back_inserter(blocks));
      if (blocks.size() * simd::kBlockRows >= kMostRows) scan_some();
    }
  }
  scan_some();
}

void Scanner::ScanInMemory(const Cells& cells, absl::Span<const Visit> visits) {
  EncodeQueries(cells.frame());
  const size_t tile_rows = simd::TileRows(ranking_.rows.dim());
  const auto cut = [&](const Visit* visit, size_t first, simd::Tile& tile) {
    cells.CutTile(*visit->cell, first, std::min(tile_rows, visit->end - first),
                  tile);
  };
  // The tile that is screened, and the next, which is fetched meanwhile.
  simd::Tile both[2];
  simd::Tile *tile = both, *next = both + 1;
  for (const Visit& visit : visits.subspan(0, 3))
    simd::PrefetchRow(visit.cell->blocks.data(), 2 * simd::kCacheLine);
  size_t tiles = 0;
  for (const Visit* visit = visits.begin(); visit != visits.end(); ++visit) {
    if (visit + 3 < visits.end())
      simd::PrefetchRow(visit[3].cell->blocks.data(), 2 * simd::kCacheLine);
    Aim(*visit);
    if (aimed_.empty()) {
      tile->rows = 0;
      continue;
    }
    if (tile->rows == 0) cut(visit, visit->begin, *tile);
    for (size_t row = visit->begin; row < visit->end; std::swap(tile, next)) {
      if (tiles++ % 16 == 0) threads_.ThrowIfCancelled();
      if ((row += tile->rows) < visit->end) {
        cut(visit, row, *next);
      } else {
        next->rows = 0;
        if (visit + 1 != visits.end()) cut(visit + 1, visit[1].begin, *next);
      }
      Screen(*visit->cell->band, *tile, *next);
    }
  }
}

void Scanner::InParts(size_t parts,
                      absl::FunctionRef<void(Scanner&, size_t)> scan) {
  std::vector<std::optional<Scanner>> helpers(parts);
  for (size_t part = 1; part < parts; ++part) {
    Scanner& helper =
        helpers[part].emplace(ranking_, queries_, threads_, exact_);
    for (uint32_t q : all_) helper.shortlists_[q].StartFrom(shortlists_[q]);
  }
  threads_.For(parts, 1, [&](size_t part, size_t) {
    Scanner& own = part == 0 ? *this : *helpers[part];
    scan(own, part);
    for (Shortlist& shortlist : own.shortlists_) shortlist.Settle();
  });
  for (size_t part = 1; part < parts; ++part) {
    for (uint32_t q : all_) shortlists_[q].Merge(helpers[part]->shortlists_[q]);
    work_ += helpers[part]->work_;
  }
}

void Scanner::Score(absl::Span<const RowId> rows,
                    absl::Span<const uint32_t> queries) {
  // Ties are broken by keys. One comparison with the latest key that any query
  // has kept rules most tied rows out for all of them.
  const Instant::Reader reader(ranking_.rows, rows, Access::kScan);
  RowId latest = kNoRow;
  for (uint32_t q : queries) {
    const auto& last = shortlists_[q].last();
    if (last && (latest == kNoRow || ranking_.KeyBefore(latest, last->row)))
      latest = last->row;
  }
  for (size_t first = 0; first < rows.size(); first += RowTile::kMostRows) {
    RowTile tile(ranking_, rows.subspan(first));
    uint64_t late = 0;
    for (size_t i = 0; latest != kNoRow && i < tile.rows().size(); ++i)
      late |= uint64_t{ranking_.KeyBefore(latest, tile.rows()[i])} << i;
    for (uint32_t q : queries) {
      const auto& last = shortlists_[q].last();
      const bool covered =
          late != 0 && last && !ranking_.KeyBefore(latest, last->row);
      shortlists_[q].Offer(tile, covered ? late : 0);
    }
  }
}

void Scanner::ScoreAll(absl::Span<const RowId> rows) {
  constexpr size_t kAtOnce = 1024;
  for (size_t first = 0; first < rows.size(); first += kAtOnce) {
    threads_.ThrowIfCancelled();
    Score(rows.subspan(first, kAtOnce), all_);
  }
}

}  // namespace carls
