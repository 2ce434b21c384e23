// Saved tables in memory.
#pragma once

#include <algorithm>
#include <string>
#include <utility>

#include "kernels/base/threads.h"
#include "kernels/client/client.h"
#include "kernels/format/records.h"
#include "sanitize/common/expect.h"

namespace carls::sanitize {

class StringSource final : public ByteSource {
 public:
  explicit StringSource(std::string bytes)
      : ByteSource("the save", bytes.size()), bytes_(std::move(bytes)) {}

  void Read(uint64_t offset, absl::Span<char> out) const override {
    Expect(offset <= size() && out.size() <= size() - offset,
           "a read ends within its source");
    std::copy_n(bytes_.data() + offset, out.size(), out.data());
  }

 private:
  const std::string bytes_;
};

inline std::string SaveToString(Client& table, const Threads& threads) {
  std::string bytes;
  table.Save([&](absl::string_view more) { bytes.append(more); }, threads);
  return bytes;
}

}  // namespace carls::sanitize
