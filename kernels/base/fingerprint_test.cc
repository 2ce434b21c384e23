#include "kernels/base/fingerprint.h"

#include <string>

#include "farmhash.h"
#include "gtest/gtest.h"
#include "kernels/base/random.h"

namespace carls {
namespace {

TEST(Fingerprint, IsTheLibrarysAtEveryLength) {
  Random random(1);
  for (int round = 0; round < 4000; ++round) {
    std::string key(round % 400, 0);
    for (char& byte : key) byte = random.Bits();
    ASSERT_EQ(Fingerprint(key), util::Fingerprint64(key.data(), key.size()))
        << key.size();
  }
}

}  // namespace
}  // namespace carls
