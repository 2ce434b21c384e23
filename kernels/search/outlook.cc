#include "kernels/search/outlook.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <optional>

#include "kernels/index/centres.h"
#include "kernels/simd/vectors.h"

namespace carls {

Outlook::Outlook(const Ranking& ranking, const Cells& cells)
    : ranking_(ranking), cells_(cells) {
  // Under the dot product, rows of half the length of the longest few rarely
  // win.
  int64_t longer_rows = 0;
  parts_.reserve(cells.bands().size());
  for (const auto& [level, band] : cells.bands()) {
    if (2048 * longer_rows < ranking.rows.size()) long_norm_ = band.most;
    longer_rows += band.size;
    // Rows of a rare norm are the much trained ones, which win far more often
    // than their number says. They also cost little to visit.
    const float favour =
        std::pow(1.0f * ranking.rows.size() / band.size, 0.05f);
    parts_.push_back({&band, size_,
                      static_cast<float>(std::min<double>(band.unit, FLT_MAX)),
                      favour});
    size_ += band.cells.size();
    if (ranking.cosine || ranking.temperature > 0 ||
        band.most >= long_norm_ / 2)
      leading_ = size_;
  }
}

const Cell& Outlook::cell(size_t number) const {
  const Part& part = std::partition_point(
      parts_.begin(), parts_.end(),
      [&](const Part& other) { return other.first <= number; })[-1];
  return *part.band->cells[number - part.first];
}

std::vector<Products> Outlook::Multiply(Queries queries,
                                        Buffer<float>& room) const {
  std::vector<simd::CodedQuery> coded;
  for (const Query* query : queries)
    coded.push_back(
        EncodeForCentres(query->values.data(), query->values.size()));
  room = Buffer<float>(queries.size() * size_);
  for (const Part& part : parts_) {
    if (part.first < leading_)
      part.band->centres.Multiply(coded, &room[part.first], size_);
  }
  std::vector<Products> products;
  for (size_t q = 0; q < queries.size(); ++q)
    products.push_back({*queries[q], &room[q * size_], leading_});
  return products;
}

void Outlook::Extend(Products& products, double threshold) const {
  const Query& query = products.query;
  std::optional<simd::CodedQuery> coded;
  for (const Part& part : parts_) {
    if (part.first < products.count) continue;
    if (part.band->most * query.norm < threshold) return;
    if (!coded)
      coded = EncodeForCentres(query.values.data(), query.values.size());
    part.band->centres.Multiply({&*coded, 1}, products.values + part.first, 0);
    products.count += part.band->cells.size();
  }
}

Evidence::Kind Outlook::KindOf(Products products, float recall,
                               float threshold) const {
  const auto& [query, values, count] = products;
  const double passing =
      query.filter->share() * ranking_.k / (ranking_.k + query.excluded.size());
  const float most = simd::Max(values, count);
  const size_t nearest = std::find(values, values + count, most) - values;
  const bool skewed =
      !query.filter->passes_all() && IsSkewed(*query.filter, cell(nearest));
  const double best =
      ranking_.cosine || long_norm_ == 0 ? query.norm : query.norm * long_norm_;
  Evidence::Kind kind(ranking_.cosine, ranking_.k, recall, passing,
                      threshold / best, most / query.norm, skewed);
  kind.topic = nearest;
  // Audits hold only while the biases weigh about the same.
  if (ranking_.temperature > 0)
    kind.family |= (std::ilogb(ranking_.temperature) % 32 + 64u) << 25;
  return kind;
}

bool Outlook::IsSkewed(const Filter& filter, const Cell& nearest) const {
  simd::Tile tile;
  const auto pin = cells_.Pin(Cells::BlocksOf(nearest, 0, simd::kMostTileRows));
  cells_.CutTile(nearest, 0, simd::kMostTileRows, tile);
  const Instant::Reader reader(ranking_.rows);
  double passed = 0;
  for (size_t i = 0; i < tile.rows; ++i)
    passed += ranking_.Admits(filter, tile.id(i));
  const double expected = filter.share() * tile.rows;
  return passed <= expected / 2 || passed > 2 * expected + 2;
}

const Outlook::Part& Outlook::PartWith(const Cell& cell) const {
  return *std::partition_point(
      parts_.begin(), parts_.end(),
      [&](const Part& part) { return part.band->level > cell.band->level; });
}

void Outlook::Promise(Products products, float caution, float* promises) const {
  const float norm = products.query.norm;
  for (const auto [band, first, unit, favour] : parts_) {
    if (first == products.count) return;
    const float* __restrict means = products.values + first;
    float* __restrict own = promises + first;
    const float* spreads = band->spreads.data();
    const float* reaches = band->reaches.data();
    const size_t count = band->cells.size();
    const float margin = caution * favour * norm;
    for (size_t c = 0; c < count; ++c) own[c] = means[c] + margin * spreads[c];
    for (size_t c = 0; !ranking_.cosine && c < count; ++c) {
      const float score = (own[c] < norm ? own[c] : norm) * reaches[c] * unit;
      own[c] = score < FLT_MAX ? score : FLT_MAX;
    }
    const double lift = products.query.bias_weight * band->top_bias;
    for (size_t c = 0; lift != 0 && c < count; ++c)
      own[c] = std::clamp<double>(own[c] + lift, -FLT_MAX, FLT_MAX);
  }
}

inline float Outlook::CautionFor(Products products, const Part& part,
                                 size_t cell, double threshold) const {
  const Query& query = products.query;
  const double reach =
      ranking_.cosine ? 1 : double{part.band->reaches[cell]} * part.unit;
  threshold -= query.bias_weight * part.band->top_bias;
  const double needed = threshold == 0 ? 0 : threshold / reach;
  if (part.first >= products.count || (!ranking_.cosine && needed > query.norm))
    return INFINITY;
  return (needed - products.values[part.first + cell]) /
         (part.band->spreads[cell] * part.favour * query.norm);
}

size_t Outlook::CountBelow(Products products, float caution,
                           absl::Span<const Scored> rows,
                           float threshold) const {
  for (const Scored& scored : rows) cells_.PrefetchPlace(scored.row);
  return std::count_if(rows.begin(), rows.end(), [&](const Scored& scored) {
    const Cell& own = cells_.CellOf(scored.row);
    return CautionFor(products, PartWith(own), own.number, threshold) > caution;
  });
}

Audit Outlook::AuditOf(Products products, absl::Span<const int32_t> first_cells,
                       absl::Span<const Scored> answer,
                       absl::FunctionRef<bool(RowId)> is_noticed) const {
  Audit audit;
  // A search that is short of k rows goes on through all cells.
  if (answer.size() < ranking_.k) {
    audit.found[0] = audit.visited[0] = 1;
    return audit;
  }
  const double threshold = answer.back().score / products.query.unit;
  Extend(products, threshold);
  std::vector<int> steps(size_, kCautionSteps);
  for (int32_t cell : first_cells) steps[cell] = 0;
  double in_reach = 0;
  for (const Part& part : parts_) {
    if (part.first == products.count) break;
    for (size_t c = 0; c < part.band->cells.size(); ++c) {
      const float caution = CautionFor(products, part, c, threshold);
      int& step = steps[part.first + c];
      step = std::min(step, StepFor(caution));
      if (caution == INFINITY) continue;
      audit.visited[step] += part.band->cells[c]->size;
      in_reach += part.band->cells[c]->size;
    }
  }
  for (float& rows : audit.visited) rows /= std::max(in_reach, 1.0);
  for (const Scored& scored : answer) {
    const Cell& own = cells_.CellOf(scored.row);
    const int step = steps[PartWith(own).first + own.number];
    audit.found[is_noticed(scored.row) ? step : kCautionSteps] +=
        1.0f / answer.size();
  }
  return audit;
}

}  // namespace carls
