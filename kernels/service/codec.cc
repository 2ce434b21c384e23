#include "kernels/service/codec.h"

#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/base/limits.h"
#include "kernels/service/transport.h"

namespace carls {

namespace {

[[noreturn]] void RefuseSize(const BytesField& field,
                             absl::string_view expected) {
  Refuse("The field ", field.name, " has ", field.bytes.size(),
         " bytes, but must have ", expected, ".");
}

}  // namespace

int64_t NewId() {
  std::random_device device;
  return std::uniform_int_distribution<int64_t>(1)(device);
}

void CheckMessageSize(double bytes, absl::string_view what) {
  if (bytes <= kMaxMessageBytes) return;
  Fail(Code::kResourceExhausted,
       absl::StrFormat("%s would have %.0f bytes or more, but a message to or "
                       "from a server may have %d. Use smaller batches.",
                       what, bytes, kMaxMessageBytes));
}

void Codec::CheckFits(const BytesField& field, Shape shape) {
  const size_t bytes = field.bytes.size();
  if (shape.rows ? bytes == *shape.rows * shape.width
                 : bytes % shape.width == 0)
    return;
  RefuseSize(field, shape.rows ? absl::StrCat(*shape.rows * shape.width)
                               : absl::StrCat("a multiple of ", shape.width));
}

void Codec::Reserve(double bytes) {
  if (mode != Mode::kReserve) return;
  // Working on it takes a few times as much.
  CheckMessageSize(reply_bytes_ += bytes, "The reply");
  CheckMemory(4 * reply_bytes_, "This call");
}

void Codec::KeyArray(pb::Keys& field, Keys& keys, Type type) {
  if (reading()) {
    OwnedKeys& owned = Keep<OwnedKeys>();
    KeyArray(field, owned, std::nullopt, type);
    keys = owned.keys();
  }
  if (!writing()) return;
  if (absl::Span<const int64_t> numbers(keys.integers(), keys.size());
      keys.integers())
    return Array(field.data, numbers);
  JoinedKeys joined(keys);
  Array(field.data, joined.bytes);
  if (type.value_or(options.key_type) == KeyType::kString)
    Array(field.lengths, joined.lengths);
}

void Codec::KeyArray(pb::Keys& field, OwnedKeys& owned,
                     std::optional<size_t> count, Type type) {
  if (Keys keys = owned.keys(); !reading()) return KeyArray(field, keys, type);
  type = type.value_or(options.key_type);
  const bool integers = type == KeyType::kInt64;
  Buffer<int64_t> numbers;
  Buffer<char> data;
  Buffer<uint32_t> lengths;
  integers ? Array(field.data, numbers) : Array(field.data, data);
  Array(field.lengths, lengths, {1, integers ? 0 : count});
  const size_t size = numbers.size() + lengths.size();
  CheckMemory(64.0 * size, "This batch of keys");
  std::vector<Key> keys;
  if (!SplitKeys({data.data(), data.size()}, lengths.span(), *type, keys) ||
      size != count.value_or(size))
    RefuseSize(field.data,
               absl::StrCat("as many as its ", count.value_or(size),
                            " keys, each of at most ", kMaxKeyBytes));
  owned = integers ? OwnedKeys(std::move(numbers))
                   : OwnedKeys(std::move(data), std::move(keys));
}

void Codec::Lists(pb::Keys& field, KeyLists& lists, Type type) {
  KeyArray(field, lists.keys, type);
  Array(field.starts, lists.starts);
  if (reading() && !AreRowSplits(lists.starts, lists.keys.size()))
    Refuse("The field starts must rise from 0 to ", lists.keys.size(), ".");
}

void Codec::Lists(std::optional<pb::Keys>& field,
                  std::optional<KeyLists>& lists, size_t count, Type type) {
  if (!field && !lists) return;
  Lists(field ? *field : field.emplace(), lists ? *lists : lists.emplace(),
        type);
  if (reading() && lists->size() != 1)
    CheckRange("The number of lists", lists->size(), count, count);
}

void Codec::ResultKeys(pb::Keys& field, KeySink& sink, size_t count) {
  if (mode == Mode::kReserve) {
    Reserve(8.0 * count);
    result_keys_.resize(count);
    // Past what a message holds, it only counts.
    sink = [this](size_t place, Key key) {
      constexpr size_t kAlwaysKept = 15;
      if (key.size() <= kAlwaysKept ||
          (long_key_bytes_ += key.size()) <= kMaxMessageBytes)
        result_keys_[place] = key;
    };
  } else if (writing()) {
    CheckMessageSize(long_key_bytes_, "The reply");
    CheckMemory(4.0 * long_key_bytes_, "This call");
    const std::vector<Key> views(result_keys_.begin(), result_keys_.end());
    Keys keys = views;
    KeyArray(field, keys);
  } else {
    OwnedKeys found;
    KeyArray(field, found, count);
    for (size_t i = 0; i < found.keys().size(); ++i) sink(i, found.keys()[i]);
  }
}

}  // namespace carls
