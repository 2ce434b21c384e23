#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "kernels/index/tally.h"

namespace carls {

// Notices when queries turn to other topics. A query's topic is any number that
// like queries share.
class Traffic {
 public:
  // Returns true if this one ends a window of queries that is unlike the past.
  bool Shifts(uint32_t topic) {
    ++counts_[topic % kTopics];
    if (++seen_ < kWindow) return false;
    // The squared distance of the two distributions, less what chance adds.
    float distance = -1.0f / kWindow, narrowness = 0;
    for (size_t t = 0; t < kTopics; ++t) {
      const float change = 1.0f * counts_[t] / kWindow - past_[t];
      distance += change * change;
      narrowness += past_[t] * past_[t];
    }
    const bool shifts =
        windows_ > 0 &&
        distance > 0.005f + narrowness / 8 + 1.0f / kWindow / windows_;
    windows_ = shifts ? 1 : windows_ + (windows_ < kMostWindows);
    for (size_t t = 0; t < kTopics; ++t)
      past_[t] += (1.0f * counts_[t] / kWindow - past_[t]) / windows_;
    counts_ = {};
    seen_ = 0;
    return shifts;
  }

 private:
  static constexpr size_t kTopics = 256;
  static constexpr int kWindow = 256, kMostWindows = 32;

  std::array<uint16_t, kTopics> counts_ = {};
  int seen_ = 0;
  // Each topic's share of so many earlier windows.
  std::array<float, kTopics> past_ = {};
  int windows_ = 0;
};

// The least share of the work of searches that goes to audits.
inline constexpr float kAuditShare = 1.0f / 16;

// Decides from audits how much caution each query needs. Safe to call from many
// threads.
class Evidence {
 public:
  using Nearness = std::pair<int, int>;

  // Queries of one kind share their audits.
  struct Kind {
    // `share` of the rows pass the query's filter. It is `skewed` if a very
    // different share passes in its nearest cell. `first_score` is the k-th
    // best of its first round, over that of a long row in its direction.
    // `closeness` is its best product with a centre, over its norm.
    Kind(bool cosine, size_t k, float recall, double share, float first_score,
         float closeness = 0, bool skewed = false);

    float recall;
    // A search goes on while more of its answer than this lies on the rim.
    // Other queries' audits say less of a `skewed` one, which must look out for
    // itself.
    float most_on_rim;
    // The kinds of one family differ in their nearness alone. They meet the
    // target together, so that a query with no row near it, whose last keys
    // cost the most, may miss what a near one did not.
    uint32_t family;
    Nearness nearness;
    // Its nearest cell, which is no part of the kind.
    uint32_t topic = 0;
  };

  struct Verdict {
    enum Action { kAudit, kScan, kProbe } action;
    int step = 0;
    float recall = 1;  // As estimated.
    // The share of its work that should go to audits.
    float doubt = 0;
  };

  // Counts the query as asked. So many are searched together.
  Verdict Judge(const Kind& kind, size_t batch = 512);
  void Record(const Kind& kind, const Audit& audit);
  // The step that its queries are mostly given, or kCautionSteps for a scan.
  int UsualStep(const Kind& kind);
  // Notes what a search at the usual step missed, beside what its audit had
  // foretold. If recent ones have missed much more than was expected, the
  // earlier audits of the family fade.
  void Check(const Kind& kind, float foretold, float missed);
  // Evidence fades as the rows change. `share` is of all rows.
  void Age(double share);
  void Forget();

  // Audits are paid for from a share of the other searches' work, in pairs of a
  // query and a row.
  void Earn(double work);
  // Notes how many rows an audit has visited.
  void NoteCost(double rows);
  // Returns how many of a batch's queries are due an audit. More are after the
  // traffic has shifted.
  size_t TakeAudits(size_t queries);

  size_t bytes() const;

 private:
  struct Choice {
    int step = kCautionSteps;
    // The share of an answer that it misses, and that with a margin for chance.
    float missed = 0, risk = 0;
  };
  struct Member {
    Tally tally;
    // About how many of the family's recent queries were of this kind.
    float traffic = 0;
    // The cheapest step with which it meets the target by itself, and that with
    // which the family does.
    Choice alone, together;
    // How many audits those rest on.
    float planned_audits = 0;
  };
  struct Family {
    void PlanIfDue(float recall);
    // Lets new audits soon outweigh the old ones.
    void Doubt();

    std::map<Nearness, Member> members;
    float planned_recall = 0;
    int until_plan = 0;
    int64_t queries = 0;
    Traffic topics, kinds;
    // For recent queries, in that of visiting all cells.
    float scan_cost = 0.5;
    // What recent searches have missed beyond the expected, and the variance of
    // one's part in that.
    float surprise = 0, variance = 0.02;
    // The misses that its queries were allowed, less those that they risked. No
    // query may overdraw it, so a run of hard kinds cannot break the target.
    float savings = 0;
  };

  mutable absl::Mutex mutex_;
  std::map<uint32_t, Family> families_ ABSL_GUARDED_BY(mutex_);
  double age_ ABSL_GUARDED_BY(mutex_) = 0;
  double credit_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t owed_audits_ ABSL_GUARDED_BY(mutex_) = 0;
  double audit_rows_ ABSL_GUARDED_BY(mutex_) = 1;
};

}  // namespace carls
