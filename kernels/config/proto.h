// Parses and serializes the plain structs that the build makes of protos/, in
// generated/protos.h. Protobuf's own C++ would have to match the exact version
// inside TensorFlow; descriptors work with any.
#pragma once

#include <cmath>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/strings/string_view.h"
#include "kernels/base/status.h"

namespace google::protobuf {
class DescriptorPool;
class FieldDescriptor;
class Message;
class Reflection;
}  // namespace google::protobuf

namespace carls {

// A serialized FileDescriptorSet of protos/. The build defines it.
extern const absl::string_view kProtoDescriptors;
const google::protobuf::DescriptorPool& ProtoPool();

// A field of the kind CORD. It shares the memory of what was parsed.
struct BytesField {
  const char* name;
  absl::Cord bytes = {};
};

// The name and the messages of the method that carries one of store/calls.h.
template <class Call>
struct Rpc;

// A protobuf message, whose fields are copied to and from a generated struct.
class Reflected {
 public:
  template <class Message>
  static Reflected New() {
    static const auto& prototype = PrototypeOf(Message::kType);
    return Reflected(prototype);
  }

  absl::Status Parse(const absl::Cord& bytes);
  absl::Cord Serialize() const;

  template <class Message>
  void CopyTo(Message& message) {
    message.ForFields(message,
                      [&](int number, auto& field) { Get(number, field); });
  }
  template <class Message>
  void CopyFrom(const Message& message) {
    message.ForFields(message, [&](int number, auto& field) {
      if (!IsUnset(field)) Set(number, field);
    });
  }

 private:
  // A part, which keeps the whole alive.
  Reflected(const Reflected& whole, google::protobuf::Message* part)
      : message_(whole.message_, part) {}

  explicit Reflected(const google::protobuf::Message& prototype);
  static const google::protobuf::Message& PrototypeOf(absl::string_view type);

  // Whether a field is left out of the bytes.
  static bool IsUnset(bool value) { return !value; }
  static bool IsUnset(int64_t value) { return value == 0; }
  static bool IsUnset(float value) {
    return value == 0 && !std::signbit(value);
  }
  static bool IsUnset(const std::string& value) { return value.empty(); }
  static bool IsUnset(const BytesField& value) { return value.bytes.empty(); }
  template <class T>
  static bool IsUnset(const std::optional<T>& value) {
    return !value;
  }
  template <class T>
  static bool IsUnset(const std::vector<T>& values) {
    return values.empty();
  }
  template <class Message>
  static bool IsUnset(const Message& message) {
    bool unset = true;
    message.ForFields(
        message, [&](int, auto& field) { unset = unset && IsUnset(field); });
    return unset;
  }

  const google::protobuf::Reflection& access() const;
  const google::protobuf::FieldDescriptor* Field(int number) const;
  bool Has(int number) const;
  Reflected Child(int number);
  // Of a repeated field.
  int Count(int number) const;
  Reflected ChildAt(int number, int index);
  Reflected NewChild(int number);

  void Get(int number, bool& value);
  void Get(int number, int64_t& value);
  void Get(int number, float& value);
  void Get(int number, std::vector<float>& values);
  void Get(int number, std::string& value);
  void Get(int number, BytesField& value);
  template <class T>
  void Get(int number, std::optional<T>& value) {
    if (Has(number)) Get(number, value.emplace());
  }
  template <class Message>
  void Get(int number, std::vector<Message>& children) {
    for (int i = 0; i < Count(number); ++i)
      ChildAt(number, i).CopyTo(children.emplace_back());
  }
  template <class Message>
  void Get(int number, Message& child) {
    if (Has(number)) Child(number).CopyTo(child);
  }

  void Set(int number, bool value);
  void Set(int number, int64_t value);
  void Set(int number, float value);
  void Set(int number, const std::vector<float>& values);
  void Set(int number, const std::string& value);
  void Set(int number, const BytesField& value);
  template <class T>
  void Set(int number, const std::optional<T>& value) {
    Set(number, *value);
  }
  template <class Message>
  void Set(int number, const std::vector<Message>& children) {
    for (const Message& child : children) NewChild(number).CopyFrom(child);
  }
  template <class Message>
  void Set(int number, const Message& child) {
    Child(number).CopyFrom(child);
  }

  std::shared_ptr<google::protobuf::Message> message_;
};

template <class Message>
absl::StatusOr<Message> Parse(const absl::Cord& bytes) {
  auto reflected = Reflected::New<Message>();
  CARLS_RETURN_IF_ERROR(reflected.Parse(bytes));
  Message message;
  reflected.CopyTo(message);
  return message;
}

template <class Message>
absl::Cord Serialize(const Message& message) {
  auto reflected = Reflected::New<Message>();
  reflected.CopyFrom(message);
  return reflected.Serialize();
}

}  // namespace carls
