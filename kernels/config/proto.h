// Reads our protos by field name. Generated C++ would have to match the exact
// protobuf version inside TensorFlow; descriptors work with any.
#ifndef CARLS_KERNELS_CONFIG_PROTO_H_
#define CARLS_KERNELS_CONFIG_PROTO_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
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
  static absl::StatusOr<Proto> Parse(const char* type, absl::string_view bytes);

  bool Has(const char* field) const;
  Proto Child(const char* field) const;
  bool Bool(const char* field) const;
  int64_t Int(const char* field) const;
  float Float(const char* field) const;
  std::vector<float> Floats(const char* field) const;
  std::string Bytes(const char* field) const;
  // For a number that the enum does not define, a name that holds the number.
  std::string EnumName(const char* field) const;

 private:
  explicit Proto(std::shared_ptr<const google::protobuf::Message> message)
      : message_(std::move(message)) {}
  const google::protobuf::FieldDescriptor* Field(const char* name) const;

  std::shared_ptr<const google::protobuf::Message> message_;
};

}  // namespace carls

#endif  // CARLS_KERNELS_CONFIG_PROTO_H_
