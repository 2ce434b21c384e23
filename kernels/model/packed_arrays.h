// A memo is all that a forward pass leaves for its backward pass: a few arrays
// in one run of bytes. It travels through the graph as a single tensor, so its
// layout is free to change. It is never stored.
//
// It also holds the keys, since TensorFlow cannot carry strings out of a loop
// or branch to a tape that is outside the function.
#pragma once

#include <array>
#include <tuple>
#include <utility>

#include "kernels/base/threads.h"
#include "kernels/model/keys.h"

namespace carls {

// Returns room for a memo of that many bytes, starting on a cache line.
using AllocateMemo = absl::FunctionRef<char*(size_t bytes)>;

[[noreturn]] void RefuseForeignMemo();

// It refers to the packed keys.
struct UnpackedKeys {
  KeyLists lists() const {
    return {integers.empty() ? views : integers, starts};
  }
  // Takes the views away.
  OwnedKeys Own() &&;

  absl::Span<const int64_t> starts;
  Keys integers;
  std::vector<Key> views;
};

size_t PackedSize(KeyLists lists);
void PackKeys(KeyLists lists, char* out);
UnpackedKeys UnpackKeys(absl::Span<const char> packed, KeyType type);

// A header, lists of keys, and an array of each T.
template <class Header, class... T>
class PackedArrays {
 public:
  using Sizes = std::array<size_t, sizeof...(T)>;
  struct Contents {
    Header header;
    Sizes sizes;
    UnpackedKeys keys;
    std::tuple<absl::Span<const T>...> arrays;
  };

  // Returns the arrays, for the caller to fill. `placed`, unless it is null, is
  // set to the memo's copy of the header.
  static std::tuple<absl::Span<T>...> Create(AllocateMemo allocate,
                                             const Header& header,
                                             KeyLists keys, const Sizes& sizes,
                                             Header** placed = nullptr) {
    const size_t key_bytes = PackedSize(keys);
    size_t bytes = InLines(sizeof(Start)) + InLines(key_bytes);
    for (size_t i = 0; i != sizes.size(); ++i)
      bytes += InLines(sizes[i] * kElementBytes[i]);
    absl::Span<char> memo(allocate(bytes), bytes);
    Start& start = Take<Start>(memo, 1)[0] = {header, key_bytes, sizes};
    if (placed) *placed = &start.header;
    PackKeys(keys, Take<char>(memo, key_bytes).data());
    // Braces evaluate from left to right.
    return std::apply(
        [&](auto... size) { return std::tuple{Take<T>(memo, size)...}; },
        sizes);
  }

  // Checks that all of the contents lie within `bytes`.
  static Contents Open(absl::string_view bytes, KeyType type) {
    if (reinterpret_cast<uintptr_t>(bytes.data()) % 8 != 0) RefuseForeignMemo();
    absl::Span<const char> memo = bytes;
    const Start start = Take<const Start>(memo, 1)[0];
    const auto take = [&](auto... size) {
      return std::tuple{Take<const T>(memo, size)...};
    };
    return {start.header, start.sizes,
            UnpackKeys(Take<const char>(memo, start.key_bytes), type),
            std::apply(take, start.sizes)};
  }

 private:
  struct Start {
    Header header;
    size_t key_bytes;
    Sizes sizes;
  };
  static constexpr Sizes kElementBytes = {sizeof(T)...};

  // Each array starts on a cache line.
  static size_t InLines(size_t bytes) { return RoundUp(bytes, 64); }

  // Takes an array off the front of `memo`.
  template <class U, class Char>
  static absl::Span<U> Take(absl::Span<Char>& memo, size_t count) {
    const size_t bytes = InLines(count * sizeof(U));
    if (count > memo.size() || bytes > memo.size()) RefuseForeignMemo();
    return {
        reinterpret_cast<U*>(std::exchange(memo, memo.subspan(bytes)).data()),
        count};
  }
};

}  // namespace carls
