// A memo is what a forward pass leaves for its backward pass: a few arrays in
// one run of bytes. It travels through the graph as a single tensor, so its
// layout is free to change. It is never stored.
#ifndef CARLS_KERNELS_TABLE_MEMO_H_
#define CARLS_KERNELS_TABLE_MEMO_H_

#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "kernels/table/threads.h"

namespace carls {

// Returns room for a memo of that many bytes.
using AllocateMemo = absl::FunctionRef<char*(size_t bytes)>;

inline absl::Status ForeignMemoError() {
  return absl::InvalidArgumentError(
      "memo does not come from a forward pass over these keys and inputs.");
}

template <class... T>
class Memo {
 public:
  // Lays out uninitialised arrays of the given sizes, each on a cache line.
  static std::tuple<absl::Span<T>...> Create(
      AllocateMemo allocate, const std::array<size_t, sizeof...(T)>& sizes) {
    Directory directory;
    size_t end = sizeof(directory);
    for (size_t i = 0; i < sizes.size(); ++i) {
      directory[i] = {RoundUp(end, kLine), sizes[i]};
      end = directory[i].offset + sizes[i] * kElementBytes[i];
    }
    char* memo = allocate(end + kLine);
    const size_t skip = -reinterpret_cast<uintptr_t>(memo) % kLine;
    for (Section& section : directory) section.offset += skip;
    std::memcpy(memo, &directory, sizeof(directory));
    return Views<T...>(memo, directory, std::index_sequence_for<T...>());
  }

  // Nothing if an array would not lie within `memo`.
  static std::optional<std::tuple<absl::Span<const T>...>> Open(
      absl::string_view memo) {
    Directory directory;
    if (memo.size() < sizeof(directory)) return std::nullopt;
    std::memcpy(&directory, memo.data(), sizeof(directory));
    for (size_t i = 0; i < directory.size(); ++i) {
      const auto [offset, size] = directory[i];
      if (offset > memo.size() ||
          size > (memo.size() - offset) / kElementBytes[i] ||
          reinterpret_cast<uintptr_t>(memo.data() + offset) % 8 != 0) {
        return std::nullopt;
      }
    }
    return Views<const T...>(memo.data(), directory,
                             std::index_sequence_for<T...>());
  }

 private:
  struct Section {
    size_t offset;
    size_t size;
  };
  using Directory = std::array<Section, sizeof...(T)>;
  static constexpr size_t kLine = 64;
  static constexpr size_t kElementBytes[] = {sizeof(T)...};

  template <class... U, class Char, size_t... kIndex>
  static std::tuple<absl::Span<U>...> Views(Char* memo,
                                            const Directory& directory,
                                            std::index_sequence<kIndex...>) {
    return {absl::Span<U>(reinterpret_cast<U*>(memo + directory[kIndex].offset),
                          directory[kIndex].size)...};
  }
};

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_MEMO_H_
