#include "kernels/model/gradient.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace carls {

namespace {

class GradientTest : public testing::Test {
 protected:
  GradientTest() {
    options_.dim = 2;
    gradient_.vectors = Buffer<float>::CopyOf({1, -4});
    gradient_.keys = OwnedKeys({"tea", "jam"});
    gradient_.key_terms = {{0, 2}, {0, 0.5}};
    gradient_.refs = Buffer<RowRef>::CopyOf({{Fingerprint("oil"), 3, 0}});
    gradient_.ref_terms = Buffer<Term>::CopyOf({{Term::kOwnDirection, -7}});
  }

  TableOptions options_;
  Gradient gradient_;
};

TEST_F(GradientTest, ItsBoundCoversVectorsAndDirections) {
  gradient_.Measure({});
  EXPECT_EQ(gradient_.bound, 2.5 * 4 + 7);
}

TEST_F(GradientTest, KeepDropsKeysAndNegativesAlike) {
  gradient_.Keep(
      [](uint64_t fingerprint) { return fingerprint == Fingerprint("jam"); });
  EXPECT_THAT(gradient_.keys.keys(), testing::ElementsAre("jam"));
  EXPECT_EQ(gradient_.key_terms.at(0).coefficient, 0.5);
  EXPECT_EQ(gradient_.refs[0].row, kNoRow);
}

TEST_F(GradientTest, OnlyAllOfItsPackedBytesUnpack) {
  const std::string packed = PackGradients({&gradient_, 1});
  EXPECT_EQ(PackGradients(UnpackGradients(packed, options_, {})), packed);
  for (size_t size = 1; size < packed.size(); ++size)
    EXPECT_FALSE(Succeeds([&] {
      UnpackGradients(packed.substr(0, size), options_, {});
    })) << size;
}

}  // namespace

}  // namespace carls
