#include "sanitize/address/mutate_message.h"

#include <utility>

#include "sanitize/address/mutate_bytes.h"
#include "sanitize/common/expect.h"
#include "sanitize/common/schema.h"

namespace carls::sanitize {
namespace {

using Field = protobuf::FieldDescriptor;

void MutateSomeField(protobuf::Message& message, Dice& dice);

void MutateField(protobuf::Message& message, const Field* field, Dice& dice) {
  const protobuf::Reflection& access = *message.GetReflection();
  if (dice.OneIn(10)) return access.ClearField(&message, field);
  if (field->is_repeated() && field->cpp_type() == Field::CPPTYPE_MESSAGE) {
    const int size = access.FieldSize(message, field),
              place = dice.Below(size + 1);
    return MutateSomeField(
        place == size ? *access.AddMessage(&message, field)
                      : *access.MutableRepeatedMessage(&message, field, place),
        dice);
  }
  if (field->is_repeated()) {
    Expect(field->cpp_type() == Field::CPPTYPE_FLOAT,
           "MutateField knows the type of each repeated field");
    for (size_t i = dice.Below(5); i > 0; --i)
      access.AddFloat(&message, field, ExtremeFloat(dice));
    return;
  }
  switch (field->cpp_type()) {
    case Field::CPPTYPE_MESSAGE:
      return MutateSomeField(*access.MutableMessage(&message, field), dice);
    case Field::CPPTYPE_BOOL:
      return access.SetBool(&message, field, !access.GetBool(message, field));
    case Field::CPPTYPE_INT32:
      return access.SetInt32(&message, field,
                             MutatedInt(access.GetInt32(message, field), dice));
    case Field::CPPTYPE_INT64:
      return access.SetInt64(&message, field,
                             MutatedInt(access.GetInt64(message, field), dice));
    case Field::CPPTYPE_FLOAT:
      return access.SetFloat(&message, field, ExtremeFloat(dice));
    case Field::CPPTYPE_ENUM:
      return access.SetEnumValue(&message, field,
                                 dice.OneOf({-1, 0, 1, 2, 3, 100}));
    case Field::CPPTYPE_STRING: {
      std::string bytes = access.GetString(message, field);
      if (field->name() == "config") {
        MutateMessage(kConfigType, bytes, dice);
      } else if (field->type() == Field::TYPE_STRING) {
        bytes.resize(dice.OneOf({0, 1, 300, 2000}), '/');
      } else {
        MutateBytes(bytes, dice);
      }
      return access.SetString(&message, field, std::move(bytes));
    }
    default:
      Expect(false, "MutateField knows the type of each field");
  }
}

void MutateSomeField(protobuf::Message& message, Dice& dice) {
  const protobuf::Descriptor& type = *message.GetDescriptor();
  if (type.field_count() == 0) return;
  const Field* field = type.field(dice.Below(type.field_count()));
  // Little of a request is read once its header is bad.
  if (field->name() == "header")
    field = type.field(dice.Below(type.field_count()));
  MutateField(message, field, dice);
}

}  // namespace

void MutateMessage(absl::string_view type, std::string& bytes, Dice& dice) {
  const auto message = NewMessage(type);
  if (!message->ParseFromString(bytes)) return MutateBytes(bytes, dice);
  MutateSomeField(*message, dice);
  bytes = message->SerializeAsString();
}

void MutateStream(absl::string_view type, Messages& messages, Dice& dice) {
  do {
    if (messages.empty() || dice.OneIn(16)) {
      MutateOrder(messages, dice);
    } else if (dice.OneIn(8)) {
      MutateBytes(dice.Among(messages), dice);
    } else if (dice.OneIn(50)) {
      std::string& noise = dice.Among(messages);
      noise.resize(dice.Below(40));
      for (char& byte : noise) byte = dice.Bits();
    } else {
      MutateMessage(type, dice.Among(messages), dice);
    }
  } while (dice.OneIn(3));
}

}  // namespace carls::sanitize
