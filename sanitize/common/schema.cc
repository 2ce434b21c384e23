#include "sanitize/common/schema.h"

#include "google/protobuf/descriptor.pb.h"
#include "google/protobuf/dynamic_message.h"
#include "google/protobuf/text_format.h"
#include "kernels/config/proto.h"
#include "kernels/service/transport.h"
#include "sanitize/common/expect.h"

namespace carls::sanitize {
namespace {

const protobuf::DescriptorPool& Descriptors() {
  static const auto* const pool = [] {
    protobuf::FileDescriptorSet files;
    Expect(files.ParseFromString(kProtoDescriptors), "the descriptors parse");
    auto* const built = new protobuf::DescriptorPool;
    for (int i = 0; i < files.file_size(); ++i) built->BuildFile(files.file(i));
    return built;
  }();
  return *pool;
}

}  // namespace

const protobuf::ServiceDescriptor& Service() {
  return *Descriptors().FindServiceByName(kServiceName);
}

std::unique_ptr<protobuf::Message> NewMessage(absl::string_view type) {
  static auto* const factory = new protobuf::DynamicMessageFactory;
  return std::unique_ptr<protobuf::Message>(
      factory->GetPrototype(Descriptors().FindMessageTypeByName(type))->New());
}

std::string FromText(absl::string_view type, const std::string& text) {
  const auto message = NewMessage(type);
  Expect(protobuf::TextFormat::ParseFromString(text, message.get()),
         "this parses: " + text);
  return message->SerializeAsString();
}

}  // namespace carls::sanitize
