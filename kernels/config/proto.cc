#include "kernels/config/proto.h"

#include <tuple>

#include "google/protobuf/descriptor.pb.h"
#include "google/protobuf/dynamic_message.h"

namespace carls {

namespace protobuf = google::protobuf;

const protobuf::DescriptorPool& ProtoPool() {
  static const auto* const pool = [] {
    auto* made = new protobuf::DescriptorPool;
    protobuf::FileDescriptorSet files;
    std::ignore = files.ParseFromString(kProtoDescriptors);
    for (const auto& file : files.file()) made->BuildFile(file);
    return made;
  }();
  return *pool;
}

const protobuf::Message& PrototypeOf(absl::string_view type) {
  static auto* const factory = new protobuf::DynamicMessageFactory;
  return *factory->GetPrototype(ProtoPool().FindMessageTypeByName(type));
}

}  // namespace carls
