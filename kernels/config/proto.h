// Parses and serializes the plain structs that the build makes of protos/, in
// generated/protos.h. Protobuf's own C++ would have to match the exact version
// inside TensorFlow; descriptors work with any.
#ifndef CARLS_KERNELS_CONFIG_PROTO_H_
#define CARLS_KERNELS_CONFIG_PROTO_H_

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/strings/string_view.h"
#include "kernels/base/status.h"

namespace google::protobuf {
class FieldDescriptor;
class Message;
}  // namespace google::protobuf

namespace carls {

// A serialized FileDescriptorSet of protos/. The build defines it.
extern const absl::string_view kProtoDescriptors;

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
  explicit Reflected(absl::string_view type);

  absl::Status Parse(const absl::Cord& bytes);
  absl::Cord Serialize() const;

  template <class Message>
  void CopyTo(Message& message) {
    message.ForFields(message,
                      [this](int number, auto& field) { Get(number, field); });
  }
  template <class Message>
  void CopyFrom(const Message& message) {
    message.ForFields(message,
                      [this](int number, auto& field) { Set(number, field); });
  }

 private:
  explicit Reflected(std::shared_ptr<google::protobuf::Message> message)
      : message_(std::move(message)) {}

  const google::protobuf::FieldDescriptor* Field(int number) const;
  bool Has(int number) const;
  Reflected Child(int number);
  void ClearIfEmpty(int number);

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
  void Get(int number, Message& child) {
    if (Has(number)) Child(number).CopyTo(child);
  }

  void Set(int number, bool value);
  void Set(int number, int64_t value);
  void Set(int number, float value);
  void Set(int number, const std::string& value);
  void Set(int number, const BytesField& value);
  template <class T>
  void Set(int number, const std::optional<T>& value) {
    if (value) Set(number, *value);
  }
  template <class Message>
  void Set(int number, const Message& child) {
    Child(number).CopyFrom(child);
    ClearIfEmpty(number);
  }

  std::shared_ptr<google::protobuf::Message> message_;
};

template <class Message>
absl::StatusOr<Message> Parse(const absl::Cord& bytes) {
  Reflected reflected(Message::kType);
  CARLS_RETURN_IF_ERROR(reflected.Parse(bytes));
  Message message;
  reflected.CopyTo(message);
  return message;
}

template <class Message>
absl::Cord Serialize(const Message& message) {
  Reflected reflected(Message::kType);
  reflected.CopyFrom(message);
  return reflected.Serialize();
}

}  // namespace carls

#endif  // CARLS_KERNELS_CONFIG_PROTO_H_
