#include "kernels/format/crc.h"

#include <string>

#include "gtest/gtest.h"
#include "kernels/base/random.h"

namespace carls {
namespace {

TEST(CrcTest, EqualsAbseilsAtAnyLengthAndAlignment) {
  Random random(1);
  std::string all(1 << 17, 0);
  for (char& byte : all) byte = random.Bits();
  for (size_t size = 0; size < all.size() / 2; size += 1 + size / 2048 * 97) {
    const absl::string_view bytes =
        absl::string_view(all).substr(size % 9, size);
    const absl::crc32c_t start(static_cast<uint32_t>(random.Bits()));
    ASSERT_EQ(ExtendCrc(start, bytes), absl::ExtendCrc32c(start, bytes))
        << size;
  }
}

}  // namespace
}  // namespace carls
