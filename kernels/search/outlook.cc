#include "kernels/search/outlook.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "kernels/index/centres.h"
#include "kernels/simd/vectors.h"

namespace carls {

Outlook::Outlook(const Ranking& ranking, const Cells& cells)
    : ranking_(ranking), cells_(cells) {
  for (const auto& [level, band] : cells.bands()) {
    // Rows of a rare norm are the much trained ones, which win far more often
    // than their number says. They also cost little to visit.
    const float favour = std::pow(1.0 * cells.rows().size() / band.size, 0.05);
    parts_.push_back({&band, size_,
                      static_cast<float>(std::min<double>(band.unit, FLT_MAX)),
                      favour});
    size_ += band.cells.size();
  }
}

const Cell& Outlook::cell(size_t number) const {
  const Part& part = std::partition_point(
      parts_.begin(), parts_.end(),
      [&](const Part& other) { return other.first <= number; })[-1];
  return *part.band->cells[number - part.first];
}

Buffer<float> Outlook::Products(Queries queries) const {
  std::vector<simd::CodedQuery> coded;
  for (const Query* query : queries)
    coded.push_back(
        EncodeForCentres(query->values.data(), query->values.size()));
  Buffer<float> products(queries.size() * size_);
  for (const Part& part : parts_)
    part.band->centres.Multiply(coded, products.data() + part.first, size_);
  return products;
}

Evidence::Kind Outlook::KindOf(const Query& query, float recall,
                               const float* products) const {
  const double passing =
      query.filter->share() * ranking_.k / (ranking_.k + query.excluded.size());
  return {ranking_.cosine, ranking_.k, recall, passing,
          simd::Max(products, size_) / query.norm};
}

const Outlook::Part& Outlook::PartWith(const Cell& cell) const {
  return *std::partition_point(
      parts_.begin(), parts_.end(),
      [&](const Part& part) { return part.band->level > cell.band->level; });
}

void Outlook::Promise(const Query& query, const float* products, float caution,
                      float* promises) const {
  const float norm = query.norm;
  for (const auto [band, first, unit, favour] : parts_) {
    const float* __restrict means = products + first;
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
  }
}

inline float Outlook::CautionFor(const Query& query, const float* products,
                                 const Part& part, size_t cell,
                                 double threshold) const {
  const double reach =
      ranking_.cosine ? 1 : double{part.band->reaches[cell]} * part.unit;
  const double needed = threshold == 0 ? 0 : threshold / reach;
  if (!ranking_.cosine && needed > query.norm) return INFINITY;
  return (needed - products[part.first + cell]) /
         (part.band->spreads[cell] * part.favour * query.norm);
}

size_t Outlook::CountBelow(const Query& query, const float* products,
                           float caution, absl::Span<const Scored> rows,
                           float threshold) const {
  for (const Scored& scored : rows) cells_.PrefetchPlace(scored.row);
  return std::count_if(rows.begin(), rows.end(), [&](const Scored& scored) {
    const Cell& own = cells_.CellOf(scored.row);
    return CautionFor(query, products, PartWith(own), own.number, threshold) >
           caution;
  });
}

Audit Outlook::AuditOf(const Query& query, const float* products,
                       absl::Span<const Scored> answer) const {
  Audit audit;
  // A search that is short of k rows goes on through all cells.
  if (answer.size() < ranking_.k) {
    audit.found[0] = audit.visited[0] = 1;
    return audit;
  }
  const double threshold = answer.back().score / query.unit;
  std::vector<int> steps(size_);
  double in_reach = 0;
  for (const Part& part : parts_) {
    for (size_t c = 0; c < part.band->cells.size(); ++c) {
      const float caution = CautionFor(query, products, part, c, threshold);
      const int step = steps[part.first + c] = StepFor(caution);
      if (caution == INFINITY) continue;
      audit.visited[step] += part.band->cells[c]->size;
      in_reach += part.band->cells[c]->size;
    }
  }
  for (float& rows : audit.visited) rows /= std::max(in_reach, 1.0);
  for (const Scored& scored : answer) {
    const Cell& own = cells_.CellOf(scored.row);
    audit.found[steps[PartWith(own).first + own.number]] +=
        1.0f / answer.size();
  }
  return audit;
}

}  // namespace carls
