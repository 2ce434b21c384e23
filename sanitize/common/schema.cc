#include "sanitize/common/schema.h"

#include "google/protobuf/descriptor.pb.h"
#include "google/protobuf/dynamic_message.h"
#include "google/protobuf/text_format.h"
#include "kernels/config/proto.h"
#include "kernels/service/transport.h"
#include "sanitize/common/expect.h"

namespace carls::sanitize {
namespace {

const pb::DescriptorPool& Descriptors() {
  static const auto* const pool = [] {
    pb::FileDescriptorSet files;
    Expect(files.ParseFromString(kProtoDescriptors), "the descriptors parse");
    auto* const built = new pb::DescriptorPool;
    for (int i = 0; i < files.file_size(); ++i) built->BuildFile(files.file(i));
    return built;
  }();
  return *pool;
}

}  // namespace

const pb::ServiceDescriptor& Service() {
  return *Descriptors().FindServiceByName(kServiceName);
}

std::unique_ptr<pb::Message> NewMessage(absl::string_view type) {
  static auto* const factory = new pb::DynamicMessageFactory;
  return std::unique_ptr<pb::Message>(
      factory->GetPrototype(Descriptors().FindMessageTypeByName(type))->New());
}

std::string FromText(absl::string_view type, const std::string& text) {
  const auto message = NewMessage(type);
  Expect(pb::TextFormat::ParseFromString(text, message.get()),
         "this parses: " + text);
  return message->SerializeAsString();
}

}  // namespace carls::sanitize
