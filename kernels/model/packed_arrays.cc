#include "kernels/model/packed_arrays.h"

namespace carls {

// Packed keys are the number of lists, whether the keys are integers side by
// side, KeyLists::starts, each key's length unless they are, and their bytes.

void RefuseForeignMemo() {
  Refuse("memo does not come from the forward pass of this gradient.");
}

OwnedKeys UnpackedKeys::Own() && {
  if (views.empty()) return OwnedKeys(integers);
  const char* const first = views.front().data();
  auto bytes = Buffer<char>::CopyOf(
      absl::MakeSpan(first, views.back().data() + views.back().size()));
  for (Key& key : views)
    key = Key(bytes.data() + (key.data() - first), key.size());
  return OwnedKeys(std::move(bytes), std::move(views));
}

size_t PackedSize(KeyLists lists) {
  size_t bytes = sizeof(int64_t) * (2 + lists.starts.size());
  if (lists.keys.integers()) return bytes + sizeof(int64_t) * lists.keys.size();
  for (Key key : lists.keys) bytes += sizeof(uint32_t) + key.size();
  return bytes;
}

void PackKeys(KeyLists lists, char* out) {
  const Keys keys = lists.keys;
  auto* numbers = reinterpret_cast<int64_t*>(out);
  *numbers++ = lists.size();
  *numbers++ = keys.integers() != nullptr;
  numbers = std::copy(lists.starts.begin(), lists.starts.end(), numbers);
  if (keys.integers())
    return void(std::copy_n(keys.integers(), keys.size(), numbers));
  auto* lengths = reinterpret_cast<uint32_t*>(numbers);
  char* bytes = reinterpret_cast<char*>(lengths + keys.size());
  for (Key key : keys) {
    *lengths++ = key.size();
    bytes = CopyKey(key, bytes);
  }
}

UnpackedKeys UnpackKeys(absl::Span<const char> packed, KeyType type) {
  const auto* numbers = reinterpret_cast<const int64_t*>(packed.data());
  const int64_t room = packed.size() / sizeof(int64_t);
  if (room < 3 || numbers[0] < 0 || numbers[0] > room - 3) RefuseForeignMemo();
  UnpackedKeys keys;
  keys.starts = absl::MakeSpan(numbers + 2, numbers[0] + 1);
  packed.remove_prefix(sizeof(int64_t) * (2 + keys.starts.size()));
  const size_t count = keys.starts.back();
  if (!AreRowSplits(keys.starts, count) ||
      count > packed.size() / sizeof(uint32_t))
    RefuseForeignMemo();
  if (numbers[1] != 0) {
    if (type != KeyType::kInt64 || packed.size() != sizeof(int64_t) * count)
      RefuseForeignMemo();
    keys.integers = Keys::Of({keys.starts.end(), count});
    return keys;
  }
  const absl::Span<const uint32_t> lengths(
      reinterpret_cast<const uint32_t*>(packed.data()), count);
  packed.remove_prefix(sizeof(uint32_t) * count);
  if (!SplitKeys({packed.data(), packed.size()}, lengths, type, keys.views))
    RefuseForeignMemo();
  return keys;
}

}  // namespace carls
