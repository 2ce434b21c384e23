// A key is a run of bytes. An int64 key is its eight bytes as they lie in
// memory, so that one table serves both kinds.
#pragma once

#include <cstring>
#include <functional>
#include <iterator>
#include <vector>

#include "kernels/base/fingerprint.h"
#include "kernels/base/limits.h"
#include "kernels/base/memory.h"

namespace carls {

// Saved tables hold these numbers.
enum class KeyType { kString = 0, kInt64 = 1 };

using Key = absl::string_view;

// Receives the key for one place of a result. May be called from several
// threads at once, for different places.
using KeySink = std::function<void(size_t place, Key key)>;

// Refers to `value`, which must outlive it.
inline Key Int64Key(const int64_t& value) {
  return Key(reinterpret_cast<const char*>(&value), sizeof(value));
}

inline int64_t Int64Value(Key key) {
  int64_t value;
  std::memcpy(&value, key.data(), sizeof(value));
  return value;
}

// Keys that lie elsewhere, as in a span: either views of them, or int64 keys
// side by side, which need no views.
class Keys {
 public:
  class Iterator;
  using value_type = Key;

  Keys() = default;
  template <class Views, class = std::enable_if_t<std::is_convertible_v<
                             const Views&, absl::Span<const Key>>>>
  Keys(const Views& views) : Keys(std::data(views), std::size(views)) {}
  Keys(std::initializer_list<Key> views) : Keys(views.begin(), views.size()) {}
  Keys(const Key* views, size_t size) : views_(views), size_(size) {}
  static Keys Of(absl::Span<const int64_t> integers) {
    Keys keys(nullptr, integers.size());
    keys.integers_ = integers.data();
    return keys;
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  // Null unless they lie side by side.
  const int64_t* integers() const { return integers_; }
  // Null if they do.
  const Key* views() const { return views_; }
  Key operator[](size_t i) const {
    return integers_ ? Int64Key(integers_[i]) : views_[i];
  }
  Iterator begin() const;
  Iterator end() const;

  Keys subspan(size_t first, size_t most = SIZE_MAX) const {
    Keys part = *this;
    integers_ ? void(part.integers_ += first) : void(part.views_ += first);
    part.size_ = std::min(most, size_ - first);
    return part;
  }
  Keys first(size_t count) const { return subspan(0, count); }

 private:
  const Key* views_ = nullptr;
  const int64_t* integers_ = nullptr;
  size_t size_ = 0;
};

class Keys::Iterator {
 public:
  using iterator_category = std::forward_iterator_tag;
  using value_type = Key;
  using difference_type = ptrdiff_t;
  using pointer = void;
  using reference = Key;

  Iterator(Keys keys, size_t place) : keys_(keys), place_(place) {}

  Key operator*() const { return keys_[place_]; }
  Iterator& operator++() { return ++place_, *this; }
  bool operator==(const Iterator& b) const { return place_ == b.place_; }
  bool operator!=(const Iterator& b) const { return place_ != b.place_; }

 private:
  Keys keys_;
  size_t place_;
};

inline Keys::Iterator Keys::begin() const { return {*this, 0}; }
inline Keys::Iterator Keys::end() const { return {*this, size_}; }

// Keys with the views that they need, but not their bytes.
class ViewedKeys {
 public:
  ViewedKeys() = default;
  ViewedKeys(Buffer<Key> views)
      : views_(std::move(views)), keys_(views_.span()) {}
  explicit ViewedKeys(absl::Span<const int64_t> integers)
      : keys_(Keys::Of(integers)) {}

  Keys span() const { return keys_; }
  size_t size() const { return keys_.size(); }
  Key operator[](size_t i) const { return keys_[i]; }

 private:
  Buffer<Key> views_;
  Keys keys_;
};

// As a == b. The library's comparison reads on past a short key, which can
// cost a cache miss.
inline bool SameKey(Key a, Key b) {
  const size_t size = a.size();
  if (size != b.size()) return false;
  const auto same_ends = [&](size_t bytes) {
    return std::memcmp(a.data(), b.data(), bytes) == 0 &&
           std::memcmp(a.data() + size - bytes, b.data() + size - bytes,
                       bytes) == 0;
  };
  return size > 16 || size < 4 ? a == b
         : size >= 8           ? same_ends(8)
                               : same_ends(4);
}

// As std::copy, which for a short key would spend most of its time on the call.
inline char* CopyKey(Key key, char* to) {
  const size_t size = key.size();
  if (size < 8 || size > 16) return std::copy(key.begin(), key.end(), to);
  std::memcpy(to, key.data(), 8);
  std::memcpy(to + size - 8, key.data() + size - 8, 8);
  return to + size;
}

// The order in which a search returns keys of equal score.
inline bool KeyLess(KeyType type, Key a, Key b) {
  return type == KeyType::kInt64 ? Int64Value(a) < Int64Value(b) : a < b;
}

// A list of keys for each example of a batch.
struct KeyLists {
  Keys keys;
  // Example i has keys[starts[i]] up to keys[starts[i + 1]].
  absl::Span<const int64_t> starts;

  size_t size() const { return starts.size() - 1; }
  // Example i's list. Where there is only one, it is every example's.
  Keys operator[](size_t i) const {
    if (size() == 1) return keys;
    return keys.subspan(starts[i], starts[i + 1] - starts[i]);
  }
};

inline bool AreRowSplits(absl::Span<const int64_t> starts, size_t key_count) {
  return !starts.empty() && starts.front() == 0 &&
         static_cast<size_t>(starts.back()) == key_count &&
         std::is_sorted(starts.begin(), starts.end());
}

// Keys as files and messages hold them.
struct JoinedKeys {
  explicit JoinedKeys(Keys keys) : lengths(keys.size()) {
    size_t total = 0;
    for (size_t i = 0; i < keys.size(); ++i)
      total += lengths[i] = keys[i].size();
    bytes = Buffer<char>(total);
    char* next = bytes.data();
    for (Key key : keys) next = CopyKey(key, next);
  }

  Buffer<uint32_t> lengths;
  Buffer<char> bytes;
};

// Cuts untrusted `bytes` into `keys` of these lengths. False if they do not
// fit.
inline bool SplitKeys(absl::string_view bytes,
                      absl::Span<const uint32_t> lengths, KeyType type,
                      std::vector<Key>& keys) {
  keys.reserve(lengths.size());
  for (size_t length : lengths) {
    const bool possible = type == KeyType::kInt64 ? length == sizeof(int64_t)
                                                  : length <= kMaxKeyBytes;
    if (!possible || length > bytes.size()) return false;
    keys.emplace_back(bytes.data(), length);
    bytes.remove_prefix(length);
  }
  return bytes.empty();
}

// Owns what a KeyLists refers to, but for the keys' bytes.
struct KeyListViews {
  KeyLists lists() const { return {keys, starts}; }

  std::vector<Key> keys;
  std::vector<int64_t> starts;
};

// Keys that own their bytes.
class OwnedKeys {
 public:
  OwnedKeys() = default;
  explicit OwnedKeys(Buffer<int64_t> integers)
      : integers_(std::move(integers)) {}
  explicit OwnedKeys(Keys keys) {
    if (keys.integers()) {
      integers_ = Buffer<int64_t>::CopyOf({keys.integers(), keys.size()});
      return;
    }
    size_t total = 0;
    for (Key key : keys) total += key.size();
    bytes_ = Buffer<char>(total);
    views_.reserve(keys.size());
    char* next = bytes_.data();
    for (Key key : keys) {
      views_.emplace_back(next, key.size());
      next = CopyKey(key, next);
    }
  }
  // `views` refer to `bytes`.
  OwnedKeys(Buffer<char> bytes, std::vector<Key> views)
      : bytes_(std::move(bytes)), views_(std::move(views)) {}

  Keys keys() const {
    return integers_.data() ? Keys::Of(integers_.span()) : views_;
  }

 private:
  Buffer<int64_t> integers_;
  Buffer<char> bytes_;
  std::vector<Key> views_;
};

// Rows are numbered densely. Removing one gives its number to the last row.
using RowId = int32_t;
inline constexpr RowId kNoRow = -1;

// Names a stored row without its key. It stays good when the row's number
// changes, and then costs a lookup.
struct RowRef {
  uint64_t fingerprint;
  RowId row;
  // While the table has this numbering, `row` is right without a look.
  uint32_t numbering;
};
inline constexpr RowRef kNoRowRef = {0, kNoRow, 0};

// The rows that some keys had, or kNoRow, under a numbering as in RowRef.
struct KnownRows {
  Buffer<RowId> rows;
  uint32_t numbering = 0;
};

}  // namespace carls
