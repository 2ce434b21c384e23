// Reads and writes our protos by field name. Generated C++ would have to match
// the exact protobuf version inside TensorFlow; descriptors work with any.
#ifndef CARLS_KERNELS_CONFIG_PROTO_H_
#define CARLS_KERNELS_CONFIG_PROTO_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/strings/string_view.h"

namespace google::protobuf {
class FieldDescriptor;
class Message;
}  // namespace google::protobuf

namespace carls {

// A serialized FileDescriptorSet of protos/. The build defines it.
extern const absl::string_view kProtoDescriptors;

// A message or a part of one. Callers name only types and fields that exist.
class Proto {
 public:
  static Proto New(absl::string_view type);
  // Fields of the kind CORD share the memory of `bytes`.
  static absl::StatusOr<Proto> Parse(absl::string_view type,
                                     const absl::Cord& bytes);
  absl::Cord Serialize() const;

  bool Has(const char* field) const;
  Proto Child(const char* field) const;
  bool Bool(const char* field) const;
  int64_t Int(const char* field) const;
  float Float(const char* field) const;
  std::vector<float> Floats(const char* field) const;
  std::string Bytes(const char* field) const;
  absl::Cord Cord(const char* field) const;
  // For a number that the enum does not define, a name that holds the number.
  std::string EnumName(const char* field) const;

  // Copies of a Proto are the same message.
  Proto MutableChild(const char* field);
  Proto& SetBool(const char* field, bool value);
  Proto& SetInt(const char* field, int64_t value);
  Proto& SetFloat(const char* field, float value);
  Proto& SetBytes(const char* field, absl::string_view value);
  Proto& SetCord(const char* field, const absl::Cord& value);
  Proto& SetEnum(const char* field, absl::string_view name);

 private:
  explicit Proto(std::shared_ptr<google::protobuf::Message> message)
      : message_(std::move(message)) {}
  const google::protobuf::FieldDescriptor* Field(const char* name) const;

  std::shared_ptr<google::protobuf::Message> message_;
};

// The types of a method's messages, by the method's full name.
struct MethodTypes {
  absl::string_view request;
  absl::string_view reply;
};
MethodTypes TypesOf(absl::string_view method);

}  // namespace carls

#endif  // CARLS_KERNELS_CONFIG_PROTO_H_
