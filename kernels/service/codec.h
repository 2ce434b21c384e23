#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "generated/protos.h"
#include "kernels/base/memory.h"
#include "kernels/config/proto.h"
#include "kernels/format/records.h"
#include "kernels/model/keys.h"
#include "kernels/model/options.h"

namespace carls {

// About the size of one message of a stream.
inline constexpr size_t kPieceBytes = 1 << 20;

// A number for a table or a client that nobody else has. It is not 0.
int64_t NewId();

// ResourceExhausted if a message of this size could not be sent.
void CheckMessageSize(double bytes, absl::string_view what);

// Hands an array over to a message.
template <class T>
absl::Cord Give(Buffer<T> array) {
  const absl::string_view bytes = BytesIn(array);
  return absl::MakeCordFromExternal(bytes, [array = std::move(array)] {});
}

template <class Array>
absl::Cord CopyOf(const Array& array) {
  return Give(Buffer<char>::CopyOf(BytesIn(array)));
}

// Moves values between a message's fields and our own types, in either
// direction. So one function describes a message for the side that writes it
// and the side that reads it. What is read is checked, so that a store can rely
// on it.
class Codec {
 public:
  enum class Mode {
    kWrite,
    kRead,
    // On the server, before the call: makes room for the results.
    kReserve,
  };

  // Any number of rows of `width` elements, or exactly `rows`.
  struct Shape {
    size_t width;
    std::optional<size_t> rows = {};
  };

  // What is read into a span or a pointer lives as long as the codec.
  Codec(Mode mode, const TableOptions& options)
      : mode(mode), options(options) {}

  size_t dim() const { return options.dim; }
  size_t width(bool biased = true) const { return options.width(biased); }
  bool writing() const { return mode == Mode::kWrite; }
  bool reading() const { return mode == Mode::kRead; }

  template <class Field, class T>
  void Value(Field& field, T& value) {
    if (writing()) field = value;
    if (reading()) value = field;
  }
  // A bool that stands for one of two values.
  template <class T>
  void Choice(bool& field, T& value, T if_true, T if_false) {
    if (writing()) field = value == if_true;
    if (reading()) value = field ? if_true : if_false;
  }

  // Writing takes the buffer away.
  template <class T>
  void Array(BytesField& field, Buffer<T>& array, Shape shape = {1, {}}) {
    if (writing()) field.bytes = Give(std::exchange(array, {}));
    if (!reading()) return;
    CheckFits(field, {shape.width * sizeof(T), shape.rows});
    array = Buffer<T>(field.bytes.size() / sizeof(T));
    CopyBytes(field.bytes, array.data());
  }
  template <class T>
  void Array(BytesField& field, absl::Span<const T>& array,
             Shape shape = {1, {}}) {
    if (writing()) field.bytes = CopyOf(array);
    if (!reading()) return;
    Buffer<T>& buffer = Keep<Buffer<T>>();
    Array(field, buffer, shape);
    array = buffer.span();
  }
  template <class T>
  void Array(BytesField& field, std::vector<T>& array, Shape shape = {1, {}}) {
    if (writing()) field.bytes = CopyOf(array);
    if (!reading()) return;
    CheckFits(field, {shape.width * sizeof(T), shape.rows});
    array.resize(field.bytes.size() / sizeof(T));
    CopyBytes(field.bytes, array.data());
  }

  // The keys are of the table's type unless another is given, as for tags.
  using Type = std::optional<KeyType>;
  void KeyArray(pb::Keys& field, OwnedKeys& keys,
                std::optional<size_t> count = std::nullopt, Type type = {});
  void KeyArray(pb::Keys& field, Keys& keys, Type type = {});
  void Lists(pb::Keys& field, KeyLists& lists, Type type = {});
  // If they are there, one list for all of `count` examples or one for each.
  void Lists(std::optional<pb::Keys>& field, std::optional<KeyLists>& lists,
             size_t count, Type type = {});

  // Results of a known size. The client has room for them, and the server makes
  // it.
  template <class T>
  void Result(BytesField& field, absl::Span<T>& room, size_t size) {
    Reserve(size * sizeof(T));
    if (mode == Mode::kReserve) room = Keep<Buffer<T>>(size).span();
    if (writing())
      field.bytes =
          absl::MakeCordFromExternal(BytesIn(room), [kept = kept_] {});
    if (!reading()) return;
    CheckFits(field, {sizeof(T), room.size()});
    CopyBytes(field.bytes, room.data());
  }
  void ResultKeys(pb::Keys& field, KeySink& sink, size_t count);
  // Under kReserve, refuses a reply that would grow too large by this much.
  void Reserve(double bytes);

  template <class T, class... Arguments>
  T& Keep(Arguments&&... arguments) {
    auto kept = std::make_shared<T>(std::forward<Arguments>(arguments)...);
    kept_.push_back(kept);
    return *kept;
  }

  Mode mode;
  const TableOptions& options;
  // The store's LastRemoval, for the replies that carry it.
  int64_t last_removal = 0;

 private:
  // `shape` is in bytes.
  static void CheckFits(const BytesField& field, Shape shape);

  double reply_bytes_ = 0;
  std::vector<std::shared_ptr<void>> kept_;
  std::vector<std::string> result_keys_;
  std::atomic<size_t> long_key_bytes_ = 0;
};

}  // namespace carls
