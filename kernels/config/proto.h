// Parses and serializes the plain structs that the build makes of protos/, in
// generated/protos.h. Protobuf's own C++ would have to match the exact version
// inside TensorFlow; descriptors work with any.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/cord.h"
#include "google/protobuf/descriptor.pb.h"
#include "google/protobuf/dynamic_message.h"
#include "google/protobuf/message.h"
#include "kernels/base/failure.h"

namespace carls {

namespace protobuf = google::protobuf;

// A serialized FileDescriptorSet of protos/. The build defines it.
extern const absl::string_view kProtoDescriptors;

inline const google::protobuf::DescriptorPool& ProtoPool() {
  static const auto* const pool = [] {
    auto* made = new protobuf::DescriptorPool;
    protobuf::FileDescriptorSet files;
    std::ignore = files.ParseFromString(kProtoDescriptors);
    for (const auto& file : files.file()) made->BuildFile(file);
    return made;
  }();
  return *pool;
}

inline const google::protobuf::Message& PrototypeOf(absl::string_view type) {
  static auto* const factory = new protobuf::DynamicMessageFactory;
  return *factory->GetPrototype(ProtoPool().FindMessageTypeByName(type));
}

// A field of the kind CORD. It shares the memory of what was parsed.
struct BytesField {
  const char* name;
  absl::Cord bytes = {};
};

// The name and the messages of the method that carries one of store/calls.h.
template <class Call>
struct Rpc;

// A field of a protobuf message, which it copies to or from the member that a
// generated struct has for it.
class ReflectedField {
  using Message = google::protobuf::Message;

 public:
  template <class Struct>
  static void GetAll(Message& from, Struct& to) {
    to.ForFields(to, [&](int number, auto& member) {
      ReflectedField(from, number).Get(member);
    });
  }
  template <class Struct>
  static void SetAll(const Struct& from, Message& to) {
    from.ForFields(from, [&](int number, auto& member) {
      ReflectedField(to, number).Set(member);
    });
  }

 private:
  ReflectedField(Message& message, int number)
      : message_(message),
        access_(*message.GetReflection()),
        field_(message.GetDescriptor()->FindFieldByNumber(number)) {}

  bool is_int32() const { return field_->cpp_type() == field_->CPPTYPE_INT32; }
  Message& Child() { return *access_.MutableMessage(&message_, field_); }

  void Get(bool& value) { value = access_.GetBool(message_, field_); }
  void Get(float& value) { value = access_.GetFloat(message_, field_); }
  void Get(std::string& value) { value = access_.GetString(message_, field_); }
  void Get(BytesField& own) { own.bytes = access_.GetCord(message_, field_); }
  void Get(int64_t& value) {
    value = field_->enum_type() ? access_.GetEnumValue(message_, field_)
            : is_int32()        ? access_.GetInt32(message_, field_)
                                : access_.GetInt64(message_, field_);
  }
  void Get(std::vector<float>& values) {
    for (int i = 0; i < access_.FieldSize(message_, field_); ++i)
      values.push_back(access_.GetRepeatedFloat(message_, field_, i));
  }
  template <class T>
  void Get(std::optional<T>& value) {
    if (access_.HasField(message_, field_)) Get(value.emplace());
  }
  template <class Struct>
  void Get(std::vector<Struct>& children) {
    for (int i = 0; i < access_.FieldSize(message_, field_); ++i)
      GetAll(*access_.MutableRepeatedMessage(&message_, field_, i),
             children.emplace_back());
  }
  template <class Struct>
  void Get(Struct& child) {
    if (access_.HasField(message_, field_)) GetAll(Child(), child);
  }

  void Set(bool value) { access_.SetBool(&message_, field_, value); }
  void Set(float value) { access_.SetFloat(&message_, field_, value); }
  void Set(const std::string& value) {
    access_.SetString(&message_, field_, value);
  }
  void Set(const BytesField& own) {
    if (!own.bytes.empty()) access_.SetString(&message_, field_, own.bytes);
  }
  void Set(int64_t value) {
    field_->enum_type() ? access_.SetEnumValue(&message_, field_, value)
    : is_int32()        ? access_.SetInt32(&message_, field_, value)
                        : access_.SetInt64(&message_, field_, value);
  }
  void Set(const std::vector<float>& values) {
    for (float value : values) access_.AddFloat(&message_, field_, value);
  }
  template <class T>
  void Set(const std::optional<T>& value) {
    if (value) Set(*value);
  }
  template <class Struct>
  void Set(const std::vector<Struct>& children) {
    for (const Struct& child : children)
      SetAll(child, *access_.AddMessage(&message_, field_));
  }
  template <class Struct>
  void Set(const Struct& child) {
    SetAll(child, Child());
    // An empty one is left out, unless it is a choice that was made.
    if (!field_->containing_oneof() && Child().ByteSizeLong() == 0)
      access_.ClearField(&message_, field_);
  }

  Message& message_;
  const google::protobuf::Reflection& access_;
  const google::protobuf::FieldDescriptor* const field_;
};

template <class Struct>
std::unique_ptr<google::protobuf::Message> NewMessageFor() {
  static const auto& prototype = PrototypeOf(Struct::kType);
  return std::unique_ptr<google::protobuf::Message>(prototype.New());
}

template <class Struct>
Struct Parse(const absl::Cord& bytes) {
  const auto message = NewMessageFor<Struct>();
  if (!message->ParseFromString(bytes))
    Refuse("These ", bytes.size(), " bytes are not a serialized ",
           Struct::kType, ".");
  Struct parsed;
  ReflectedField::GetAll(*message, parsed);
  return parsed;
}

template <class Struct>
absl::Cord Serialize(const Struct& value) {
  const auto message = NewMessageFor<Struct>();
  ReflectedField::SetAll(value, *message);
  return message->SerializeAsCord();
}

}  // namespace carls
