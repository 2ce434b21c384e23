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

}  // namespace

absl::StatusOr<Proto> Proto::Parse(const char* type, absl::string_view bytes) {
  static Schema* const schema = new Schema;
  std::shared_ptr<pb::Message> message(
      schema->factory.GetPrototype(schema->pool.FindMessageTypeByName(type))
          ->New());
  if (message->ParseFromString(bytes)) return Proto(std::move(message));
  return absl::InvalidArgumentError(absl::StrCat(
      "These ", bytes.size(), " bytes are not a serialized ", type, "."));
}

const pb::FieldDescriptor* Proto::Field(const char* name) const {
  return message_->GetDescriptor()->FindFieldByName(name);
}

bool Proto::Has(const char* field) const {
  return message_->GetReflection()->HasField(*message_, Field(field));
}

Proto Proto::Child(const char* field) const {
  return Proto({message_, &message_->GetReflection()->GetMessage(
                              *message_, Field(field))});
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

std::string Proto::EnumName(const char* field) const {
  return std::string(
      message_->GetReflection()->GetEnum(*message_, Field(field))->name());
}

}  // namespace carls
