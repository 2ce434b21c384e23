#include "kernels/model/packed_arrays.h"

namespace carls {

// Packed keys are the number of lists, KeyLists::starts, each key's length, and
// the keys' bytes.

absl::Status ForeignMemoError() {
  return absl::InvalidArgumentError(
      "memo does not come from the forward pass of this gradient.");
}

size_t PackedSize(KeyLists lists) {
  size_t bytes = sizeof(int64_t) * (1 + lists.starts.size()) +
                 sizeof(uint32_t) * lists.keys.size();
  for (Key key : lists.keys) bytes += key.size();
  return bytes;
}

void PackKeys(KeyLists lists, char* out) {
  auto* numbers = reinterpret_cast<int64_t*>(out);
  numbers[0] = lists.size();
  auto* lengths = reinterpret_cast<uint32_t*>(
      std::copy(lists.starts.begin(), lists.starts.end(), numbers + 1));
  char* bytes = reinterpret_cast<char*>(lengths + lists.keys.size());
  for (Key key : lists.keys) {
    *lengths++ = key.size();
    bytes = CopyKey(key, bytes);
  }
}

absl::StatusOr<KeyListViews> UnpackKeys(absl::Span<const char> packed,
                                        KeyType type) {
  const auto* numbers = reinterpret_cast<const int64_t*>(packed.data());
  const int64_t room = packed.size() / sizeof(int64_t);
  if (room < 2 || numbers[0] < 0 || numbers[0] > room - 2)
    return ForeignMemoError();
  KeyListViews views;
  views.starts.assign(numbers + 1, numbers + 2 + numbers[0]);
  packed.remove_prefix(sizeof(int64_t) * (1 + views.starts.size()));
  const size_t count = views.starts.back();
  if (!AreRowSplits(views.starts, count) ||
      count > packed.size() / sizeof(uint32_t))
    return ForeignMemoError();

  const absl::Span<const uint32_t> lengths(
      reinterpret_cast<const uint32_t*>(packed.data()), count);
  packed.remove_prefix(sizeof(uint32_t) * count);
  if (!SplitKeys({packed.data(), packed.size()}, lengths, type, views.keys))
    return ForeignMemoError();
  return views;
}

}  // namespace carls
