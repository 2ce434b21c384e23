#include "kernels/index/evidence.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/index/cells.h"

namespace carls {
namespace {

// No kind is trusted on fewer audits.
constexpr float kLeastAudits = 32;
// No kind may miss more than so many times what the target allows.
constexpr float kMostUnfairness = 4;
// In whole answers. Over n queries, the target may be missed by this over n.
constexpr float kMostSavings = 0.6;
// A plan takes as long as several searches.
constexpr int64_t kLeastPlanQueries = 128, kMostPlanQueries = 1024;
// Enough to show that queries miss several times what they may.
constexpr size_t kAuditsAfterShift = 16;

int NearnessOf(bool cosine, float score) {
  if (!(score > 0)) return score == -INFINITY ? -2 : -1;
  return std::min(score, 1.0f) * (cosine ? 6 : 8);
}

// What to add to an estimate of the misses, whose variance is `uncertainty`.
float MarginFor(float uncertainty, float allowed) {
  // Chance should hardly ever take the misses further beyond those allowed.
  const float tolerated = std::min(0.008f, 0.6f * allowed);
  const float error = std::sqrt(uncertainty);
  return std::max(error / 4, 2.25f * error - tolerated);
}

struct Curves {
  // The step of the least cost, when a whole answer missed costs `price`.
  int Cheapest(float price, float most_missed) const {
    int best = kCautionSteps;
    for (int step = best - 1; step >= 0 && misses[step] <= most_missed;
         --step) {
      if (costs[step] + price * misses[step] <
          costs[best] + price * misses[best])
        best = step;
    }
    return best;
  }

  Tally::Curve misses, costs;
};

}  // namespace

Evidence::Kind::Kind(bool cosine, size_t k, float recall, double share,
                     float first_score, float closeness, bool skewed)
    : recall(recall),
      nearness(NearnessOf(cosine, first_score),
               std::clamp(closeness, 0.0f, 0.99f) * 10) {
  const uint32_t depth = std::lround(std::log2(k));
  const uint32_t rarity = std::lround(-std::log2(std::max(share, 1e-9)));
  // Targets that allow about as many misses are of one strictness.
  const int strictness = std::lround(-std::log2(1 - recall));
  family = cosine | depth << 1 | rarity << 8 | strictness << 16 | skewed << 24;
  // Less makes hard queries cost much more than they gain.
  constexpr float kUsual = 0.375, kTimesAllowed = 3;
  const float own = kTimesAllowed * std::exp2(-1.0f * strictness);
  most_on_rim = skewed ? own : std::max(own, kUsual);
}

// The least work for a given mean risk comes when all kinds pay one price for
// it.
void Evidence::Family::PlanIfDue(float recall) {
  if (--until_plan >= 0 && planned_recall == recall) return;
  const float allowed = 1 - recall;
  const float most_missed =
      std::min(kMostUnfairness * allowed, (1 + allowed) / 2);
  std::vector<std::pair<Member*, Curves>> trusted;
  float total = 0;
  Comparison all;
  for (const auto& [nearness, member] : members) {
    all.foretold += member.tally.comparison().foretold;
    all.missed += member.tally.comparison().missed;
  }
  for (auto& [nearness, member] : members) {
    member.traffic *= 0.8f;
    member.planned_audits = 0;
    if (member.tally.audits() < kLeastAudits) continue;
    member.planned_audits = member.tally.audits();
    trusted.push_back(
        {&member,
         {member.tally.Misses(all.Factor(1)), member.tally.Costs(scan_cost)}});
    total += member.traffic + 1;
  }
  // The kinds' errors partly cancel, so they share one margin.
  const auto choose = [&](float log_price) {
    float missed = 0, uncertainty = 0;
    for (auto& [member, curves] : trusted) {
      const int step = curves.Cheapest(std::exp2(log_price), most_missed);
      const float weight = (member->traffic + 1) / total;
      member->together = {step, curves.misses[step]};
      missed += weight * curves.misses[step];
      uncertainty += weight * weight * member->tally.Uncertainty(step);
    }
    const float margin = MarginFor(uncertainty, allowed);
    for (auto& [member, curves] : trusted)
      member->together.risk = member->together.missed + margin;
    return missed + margin - allowed;
  };
  float low = -16, high = 16;
  for (int round = 0; round < 11; ++round) {
    const float middle = (low + high) / 2;
    (choose(middle) > 0 ? low : high) = middle;
  }
  choose(high);
  for (auto& [member, curves] : trusted) {
    member->alone = {};
    for (int step = kCautionSteps - 1; step >= 0; --step) {
      const float missed = curves.misses[step];
      const float risk =
          missed + MarginFor(member->tally.Uncertainty(step), allowed);
      if (risk > allowed) break;
      if (curves.costs[step] < curves.costs[member->alone.step])
        member->alone = {step, missed, risk};
    }
  }
  planned_recall = recall;
  until_plan = std::clamp(queries / 4, kLeastPlanQueries, kMostPlanQueries);
}

void Evidence::Family::Doubt() {
  constexpr float kAuditsKept = kLeastAudits / 4;
  for (auto& [nearness, member] : members)
    member.tally.Fade(kAuditsKept /
                      std::max(member.tally.audits(), kAuditsKept));
  surprise = until_plan = 0;
}

Evidence::Verdict Evidence::Judge(const Kind& kind, size_t batch) {
  absl::MutexLock lock(mutex_);
  Family& family = families_[kind.family];
  Member& member = family.members[kind.nearness];
  ++member.traffic;
  // A scan reads its rows in order, and for all queries at once.
  const float scan_cost = 0.5f + 1.0f / batch;
  family.scan_cost += (scan_cost - family.scan_cost) /
                      std::min(++family.queries, kMostPlanQueries);
  if (family.topics.Shifts(kind.topic)) {
    owed_audits_ = kAuditsAfterShift;
    family.until_plan = 0;
  }
  // A kind that was rare was audited on queries unlike those that now fill it.
  if (family.kinds.Shifts(16 * kind.nearness.first + kind.nearness.second))
    family.Doubt();
  const float audits = member.tally.audits();
  if (audits < kLeastAudits) return {Verdict::kAudit};
  family.PlanIfDue(kind.recall);

  const float purse = family.savings + (1 - kind.recall);
  const Choice choice =
      member.together.risk <= purse ? member.together : member.alone;
  family.savings = std::min(purse - choice.risk, kMostSavings);
  if (choice.step < kCautionSteps) {
    return {Verdict::kProbe, choice.step, 1 - choice.missed,
            std::clamp(8 / audits, kAuditShare, 0.25f)};
  }
  // A scan is an audit but for a little bookkeeping.
  return {audits < 8 * kLeastAudits ? Verdict::kAudit : Verdict::kScan};
}

void Evidence::Record(const Kind& kind, const Audit& audit) {
  absl::MutexLock lock(mutex_);
  Family& family = families_[kind.family];
  Member& member = family.members[kind.nearness];
  member.tally.Add(audit.Outcomes(kind.most_on_rim));
  if (member.tally.audits() >=
      std::max(kLeastAudits, 1.25f * member.planned_audits))
    family.until_plan = 0;
}

int Evidence::UsualStep(const Kind& kind) {
  absl::MutexLock lock(mutex_);
  Family& family = families_[kind.family];
  const Member& member = family.members[kind.nearness];
  if (member.tally.audits() < kLeastAudits) return kCautionSteps;
  family.PlanIfDue(kind.recall);
  return member.together.step;
}

// This is Page's cumulative sum test.
void Evidence::Check(const Kind& kind, float foretold, float missed) {
  absl::MutexLock lock(mutex_);
  Family& family = families_[kind.family];
  const float allowed = 1 - kind.recall, slack = 0.01f + allowed / 2;
  Member& own = family.members[kind.nearness];
  own.tally.Compare(foretold, missed, kind.recall);
  const float expected = own.together.missed;
  // No one search reaches this, and chance less than once in a thousand audits.
  const float alarm = 1 + 3.5f * family.variance / slack;
  family.surprise = std::max(
      family.surprise + missed - std::max(expected, allowed) - slack, 0.0f);
  const float square = (missed - expected) * (missed - expected);
  family.variance += (square - family.variance) / 512;
  if (family.surprise > alarm / 2)
    owed_audits_ = std::max<size_t>(owed_audits_, kAuditsAfterShift / 2);
  if (family.surprise > alarm) family.Doubt();
}

void Evidence::Age(double share) {
  // After this share of the rows has changed, an audit counts for half.
  constexpr double kHalfLife = 0.125;
  absl::MutexLock lock(mutex_);
  if ((age_ += share) < kHalfLife / 16) return;
  for (auto& [code, family] : families_) {
    for (auto& [nearness, member] : family.members)
      member.tally.Fade(std::exp2(-age_ / kHalfLife));
    family.until_plan = 0;
  }
  age_ = 0;
}

void Evidence::Forget() {
  absl::MutexLock lock(mutex_);
  families_.clear();
  age_ = credit_ = owed_audits_ = 0;
}

void Evidence::Earn(double work) {
  absl::MutexLock lock(mutex_);
  credit_ += work;
}

void Evidence::NoteCost(double rows) {
  absl::MutexLock lock(mutex_);
  audit_rows_ = std::max(rows, 1.0);
}

size_t Evidence::TakeAudits(size_t queries) {
  // So many share the reading of the rows.
  constexpr size_t kAtOnce = 16;
  absl::MutexLock lock(mutex_);
  if (const size_t owed = std::min(owed_audits_, queries); owed > 0) {
    owed_audits_ -= owed;
    return owed;
  }
  const size_t count =
      std::clamp<double>(credit_ / audit_rows_ - kReadingCost, 0, queries);
  if (count < std::min(queries, kAtOnce)) return 0;
  credit_ = 0;
  return count;
}

size_t Evidence::bytes() const {
  absl::ReaderMutexLock lock(mutex_);
  size_t members = 0;
  for (const auto& [code, family] : families_) members += family.members.size();
  return members * sizeof(Member) + families_.size() * sizeof(Family);
}

}  // namespace carls
