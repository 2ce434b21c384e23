// A memo is all that a forward pass leaves for its backward pass: a few arrays
// in one run of bytes. It travels through the graph as a single tensor, so its
// layout is free to change. It is never stored.
//
// It also holds the keys, since TensorFlow cannot carry strings out of a loop
// or branch to a tape that is outside the function.
#pragma once

#include <array>
#include <cstring>
#include <tuple>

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
  struct Contents {
    Header header;
    UnpackedKeys keys;
    std::tuple<absl::Span<const T>...> arrays;
  };

  // Returns the arrays, for the caller to fill. `placed`, unless it is null, is
  // set to the memo's copy of the header.
  static std::tuple<absl::Span<T>...> Create(
      AllocateMemo allocate, const Header& header, KeyLists keys,
      const std::array<size_t, sizeof...(T)>& sizes,
      Header** placed = nullptr) {
    Start start = {header, {}};
    size_t end = sizeof(start);
    for (size_t i = 0; i < start.sections.size(); ++i) {
      start.sections[i] = {RoundUp(end, kLine),
                           i == 0 ? PackedSize(keys) : sizes[i - 1]};
      end =
          start.sections[i].offset + start.sections[i].size * kElementBytes[i];
    }
    char* memo = allocate(end);
    std::memcpy(memo, &start, sizeof(start));
    if (placed) *placed = reinterpret_cast<Header*>(memo);
    PackKeys(keys, memo + start.sections[0].offset);
    return Arrays<T...>(memo, start, std::index_sequence_for<T...>());
  }

  // Checks that all of the contents lie within `memo`.
  static Contents Open(absl::string_view memo, KeyType type) {
    Start start;
    if (memo.size() < sizeof(start)) RefuseForeignMemo();
    std::memcpy(&start, memo.data(), sizeof(start));
    for (size_t i = 0; i < start.sections.size(); ++i) {
      const auto [offset, size] = start.sections[i];
      if (offset > memo.size() ||
          size > (memo.size() - offset) / kElementBytes[i] ||
          reinterpret_cast<uintptr_t>(memo.data() + offset) % 8 != 0) {
        RefuseForeignMemo();
      }
    }
    const Section packed = start.sections[0];
    return {start.header,
            UnpackKeys({memo.data() + packed.offset, packed.size}, type),
            Arrays<const T...>(memo.data(), start,
                               std::index_sequence_for<T...>())};
  }

 private:
  struct Section {
    size_t offset;
    size_t size;
  };
  struct Start {
    Header header;
    std::array<Section, 1 + sizeof...(T)> sections;  // The keys are first.
  };
  static constexpr size_t kLine = 64;
  static constexpr size_t kElementBytes[] = {1, sizeof(T)...};

  template <class... U, class Char, size_t... kIndex>
  static std::tuple<absl::Span<U>...> Arrays([[maybe_unused]] Char* memo,
                                             const Start& start,
                                             std::index_sequence<kIndex...>) {
    return {absl::Span<U>(
        reinterpret_cast<U*>(memo + start.sections[kIndex + 1].offset),
        start.sections[kIndex + 1].size)...};
  }
};

}  // namespace carls
