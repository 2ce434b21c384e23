#include "kernels/config/proto.h"

#include "absl/strings/str_cat.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/descriptor.pb.h"
#include "google/protobuf/dynamic_message.h"

namespace carls {
namespace {

namespace pb = google::protobuf;

struct Schema {
  Schema() {
    pb::FileDescriptorSet files;
    files.ParseFromString(kProtoDescriptors);
    for (const auto& file : files.file()) pool.BuildFile(file);
  }

  pb::DescriptorPool pool;
  pb::DynamicMessageFactory factory;
};

Schema& TheSchema() {
  static Schema* const schema = new Schema;
  return *schema;
}

}  // namespace

MethodTypes TypesOf(absl::string_view method) {
  const pb::MethodDescriptor* found = TheSchema().pool.FindMethodByName(method);
  return {found->input_type()->full_name(), found->output_type()->full_name()};
}

Proto Proto::New(absl::string_view type) {
  Schema& schema = TheSchema();
  return Proto(std::shared_ptr<pb::Message>(
      schema.factory.GetPrototype(schema.pool.FindMessageTypeByName(type))
          ->New()));
}

absl::StatusOr<Proto> Proto::Parse(absl::string_view type,
                                   const absl::Cord& bytes) {
  Proto proto = New(type);
  if (proto.message_->ParseFromString(bytes)) return proto;
  return absl::InvalidArgumentError(absl::StrCat(
      "These ", bytes.size(), " bytes are not a serialized ", type, "."));
}

absl::Cord Proto::Serialize() const { return message_->SerializeAsCord(); }

const pb::FieldDescriptor* Proto::Field(const char* name) const {
  return message_->GetDescriptor()->FindFieldByName(name);
}

bool Proto::Has(const char* field) const {
  return message_->GetReflection()->HasField(*message_, Field(field));
}

Proto Proto::Child(const char* field) const {
  // An unset child is a default that all messages share, so it gets a new one.
  if (!Has(field)) return New(Field(field)->message_type()->full_name());
  return Proto(*this).MutableChild(field);
}

bool Proto::Bool(const char* field) const {
  return message_->GetReflection()->GetBool(*message_, Field(field));
}

int64_t Proto::Int(const char* field) const {
  const pb::Reflection* reflection = message_->GetReflection();
  return Field(field)->cpp_type() == pb::FieldDescriptor::CPPTYPE_INT32
             ? reflection->GetInt32(*message_, Field(field))
             : reflection->GetInt64(*message_, Field(field));
}

float Proto::Float(const char* field) const {
  return message_->GetReflection()->GetFloat(*message_, Field(field));
}

std::vector<float> Proto::Floats(const char* field) const {
  const pb::Reflection* reflection = message_->GetReflection();
  const pb::FieldDescriptor* descriptor = Field(field);
  std::vector<float> values(reflection->FieldSize(*message_, descriptor));
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = reflection->GetRepeatedFloat(*message_, descriptor, i);
  }
  return values;
}

std::string Proto::Bytes(const char* field) const {
  return message_->GetReflection()->GetString(*message_, Field(field));
}

absl::Cord Proto::Cord(const char* field) const {
  return message_->GetReflection()->GetCord(*message_, Field(field));
}

std::string Proto::EnumName(const char* field) const {
  return std::string(
      message_->GetReflection()->GetEnum(*message_, Field(field))->name());
}

Proto Proto::MutableChild(const char* field) {
  return Proto({message_, message_->GetReflection()->MutableMessage(
                              message_.get(), Field(field))});
}

Proto& Proto::SetBool(const char* field, bool value) {
  message_->GetReflection()->SetBool(message_.get(), Field(field), value);
  return *this;
}

Proto& Proto::SetInt(const char* field, int64_t value) {
  message_->GetReflection()->SetInt64(message_.get(), Field(field), value);
  return *this;
}

Proto& Proto::SetFloat(const char* field, float value) {
  message_->GetReflection()->SetFloat(message_.get(), Field(field), value);
  return *this;
}

Proto& Proto::SetBytes(const char* field, absl::string_view value) {
  message_->GetReflection()->SetString(message_.get(), Field(field),
                                       std::string(value));
  return *this;
}

Proto& Proto::SetCord(const char* field, const absl::Cord& value) {
  message_->GetReflection()->SetString(message_.get(), Field(field), value);
  return *this;
}

Proto& Proto::SetEnum(const char* field, absl::string_view name) {
  message_->GetReflection()->SetEnum(
      message_.get(), Field(field),
      Field(field)->enum_type()->FindValueByName(name));
  return *this;
}

}  // namespace carls
