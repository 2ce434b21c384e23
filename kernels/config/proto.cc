#include "kernels/config/proto.h"

#include <tuple>

#include "absl/strings/str_cat.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/descriptor.pb.h"
#include "google/protobuf/dynamic_message.h"

namespace carls {
namespace {

namespace protobuf = google::protobuf;

struct Schema {
  Schema() {
    protobuf::FileDescriptorSet files;
    std::ignore = files.ParseFromString(kProtoDescriptors);
    for (const auto& file : files.file()) pool.BuildFile(file);
  }

  protobuf::DescriptorPool pool;
  protobuf::DynamicMessageFactory factory;
};

Schema& TheSchema() {
  static Schema* const schema = new Schema;
  return *schema;
}

}  // namespace

const protobuf::DescriptorPool& ProtoPool() { return TheSchema().pool; }

const protobuf::Message& Reflected::PrototypeOf(absl::string_view type) {
  Schema& schema = TheSchema();
  return *schema.factory.GetPrototype(schema.pool.FindMessageTypeByName(type));
}

Reflected::Reflected(const protobuf::Message& prototype)
    : message_(prototype.New()) {}

absl::Status Reflected::Parse(const absl::Cord& bytes) {
  if (message_->ParseFromString(bytes)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("These ", bytes.size(),
                                                 " bytes are not a serialized ",
                                                 message_->GetTypeName(), "."));
}

absl::Cord Reflected::Serialize() const { return message_->SerializeAsCord(); }

const protobuf::Reflection& Reflected::access() const {
  return *message_->GetReflection();
}

const protobuf::FieldDescriptor* Reflected::Field(int number) const {
  return message_->GetDescriptor()->FindFieldByNumber(number);
}

bool Reflected::Has(int number) const {
  return access().HasField(*message_, Field(number));
}

Reflected Reflected::Child(int number) {
  return {*this, access().MutableMessage(message_.get(), Field(number))};
}

int Reflected::Count(int number) const {
  return access().FieldSize(*message_, Field(number));
}

Reflected Reflected::ChildAt(int number, int index) {
  return {*this, access().MutableRepeatedMessage(message_.get(), Field(number),
                                                 index)};
}

Reflected Reflected::NewChild(int number) {
  return {*this, access().AddMessage(message_.get(), Field(number))};
}

void Reflected::Get(int number, int64_t& value) {
  const protobuf::FieldDescriptor* field = Field(number);
  value = field->enum_type() ? access().GetEnumValue(*message_, field)
          : field->cpp_type() == field->CPPTYPE_INT32
              ? access().GetInt32(*message_, field)
              : access().GetInt64(*message_, field);
}

void Reflected::Set(int number, int64_t value) {
  const protobuf::FieldDescriptor* field = Field(number);
  field->enum_type() ? access().SetEnumValue(message_.get(), field, value)
  : field->cpp_type() == field->CPPTYPE_INT32
      ? access().SetInt32(message_.get(), field, value)
      : access().SetInt64(message_.get(), field, value);
}

void Reflected::Set(int number, const std::vector<float>& values) {
  for (float value : values)
    access().AddFloat(message_.get(), Field(number), value);
}

void Reflected::Get(int number, std::vector<float>& values) {
  values.resize(Count(number));
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = access().GetRepeatedFloat(*message_, Field(number), i);
}

void Reflected::Get(int number, bool& value) {
  value = access().GetBool(*message_, Field(number));
}

void Reflected::Set(int number, bool value) {
  access().SetBool(message_.get(), Field(number), value);
}

void Reflected::Get(int number, float& value) {
  value = access().GetFloat(*message_, Field(number));
}

void Reflected::Set(int number, float value) {
  access().SetFloat(message_.get(), Field(number), value);
}

void Reflected::Get(int number, std::string& value) {
  value = access().GetString(*message_, Field(number));
}

void Reflected::Set(int number, const std::string& value) {
  access().SetString(message_.get(), Field(number), value);
}

void Reflected::Get(int number, BytesField& value) {
  value.bytes = access().GetCord(*message_, Field(number));
}

void Reflected::Set(int number, const BytesField& value) {
  access().SetString(message_.get(), Field(number), value.bytes);
}

}  // namespace carls
