#include "kernels/index/evidence.h"

#include "gtest/gtest.h"
#include "kernels/base/random.h"

namespace carls {
namespace {

using Verdict = Evidence::Verdict;

// A tenth of its answer is found only at this cost.
Audit AuditCosting(float cost) {
  Audit audit;
  audit.found[10] = 0.9;
  audit.found[40] = 0.1;
  audit.visited[10] = 0.01;
  audit.visited[40] = cost;
  return audit;
}

TEST(EvidenceTest, OnlyRecentAuditsOfTheSameKindVouch) {
  const Evidence::Kind kind(true, 100, 0.8, 1, 0.8);
  Evidence evidence;
  for (int i = 0; i < 100; ++i) {
    EXPECT_EQ(evidence.Judge(kind).action == Verdict::kAudit, i < 32);
    evidence.Record(kind, AuditCosting(0.2));
  }
  EXPECT_NEAR(evidence.Judge(kind).recall, 0.9, 1e-4);
  EXPECT_EQ(evidence.Judge({true, 10, 0.8, 1, 0.8}).action, Verdict::kAudit);
  evidence.Age(1);
  EXPECT_EQ(evidence.Judge(kind).action, Verdict::kAudit);
}

TEST(EvidenceTest, HardQueriesMissOnlyWhatEasyOnesHaveSaved) {
  const Evidence::Kind easy(true, 100, 0.94, 1, 0.8),
      hard(true, 100, 0.94, 1, 0.3);
  Evidence evidence;
  for (int i = 0; i < 400; ++i) {
    evidence.Record(easy, AuditCosting(0.01));
    evidence.Record(hard, AuditCosting(0.3));
  }
  const auto recall_of_hard = [&](int easy_between) {
    double sum = 0;
    for (int i = 0; i < 100; ++i) {
      for (int j = 0; j < easy_between; ++j) evidence.Judge(easy);
      sum += evidence.Judge(hard).recall;
    }
    return sum / 100;
  };
  EXPECT_LT(recall_of_hard(3), 0.91);
  EXPECT_GT(recall_of_hard(0), 0.93);
}

TEST(EvidenceTest, RealSearchesCorrectWhatAuditsForetell) {
  const Evidence::Kind kind(true, 100, 0.92, 1, 0.8);
  const auto step_after = [&](float really_missed) {
    Evidence evidence;
    for (int i = 0; i < 400; ++i) {
      evidence.Record(kind, AuditCosting(0.2));
      evidence.Check(kind, 0.1, really_missed);
    }
    return evidence.Judge(kind).step;
  };
  EXPECT_GE(step_after(0.1), 40);
  EXPECT_LT(step_after(0.06), 40);
}

TEST(EvidenceTest, AShiftOfTopicsBuysAuditsAndASteadyMixDoesNot) {
  Evidence::Kind kind(true, 100, 0.8, 1, 0.8);
  for (double skew : {1, 4, 20}) {
    Evidence evidence;
    Random random(0);
    for (int i = 0; i < 100'000; ++i) {
      kind.topic = 1000 * std::pow(random.Uniform(), skew);
      evidence.Judge(kind);
    }
    EXPECT_EQ(evidence.TakeAudits(100), 0u) << skew;
    for (int i = 0; i < 512; ++i) {
      kind.topic = 100 + random.Bits() % 50;
      evidence.Judge(kind);
    }
    EXPECT_EQ(evidence.TakeAudits(100), 16u) << skew;
  }
}

TEST(EvidenceTest, ARareKindThatBecomesTheTrafficIsAuditedAnew) {
  const Evidence::Kind usual(true, 100, 0.8, 1, 0.8),
      rare(true, 100, 0.8, 1, 0.3);
  Evidence evidence;
  for (int i = 0; i < 200; ++i) {
    evidence.Record(usual, AuditCosting(0.2));
    evidence.Record(rare, AuditCosting(0.2));
  }
  Random random(0);
  for (int i = 0; i < 100'000; ++i) {
    ASSERT_EQ(evidence.Judge(random.Bits() % 20 ? usual : rare).action,
              Verdict::kProbe);
  }
  for (int i = 0; i < 512; ++i) evidence.Judge(rare);
  EXPECT_EQ(evidence.Judge(rare).action, Verdict::kAudit);
}

TEST(EvidenceTest, AFewBadSearchesOutweighManyOldAudits) {
  const Evidence::Kind kind(true, 100, 0.88, 1, 0.8);
  Evidence evidence;
  for (int i = 0; i < 2000; ++i) {
    evidence.Record(kind, AuditCosting(0.2));
    evidence.UsualStep(kind);
    if (i >= 32) evidence.Check(kind, i % 2 * 0.2, i % 2 * 0.2);
  }
  EXPECT_EQ(evidence.Judge(kind).action, Verdict::kProbe);
  for (int i = 0; i < 16; ++i) evidence.Check(kind, 0.35, 0.35);
  EXPECT_EQ(evidence.Judge(kind).action, Verdict::kAudit);
}

}  // namespace
}  // namespace carls
