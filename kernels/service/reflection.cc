#include "kernels/service/reflection.h"

#include <string>

#include "google/protobuf/descriptor.h"
#include "google/protobuf/descriptor.pb.h"
#include "google/protobuf/text_format.h"
#include "google/protobuf/unknown_field_set.h"
#include "kernels/config/proto.h"
#include "kernels/platform/guarded.h"

namespace carls {
namespace {

using google::protobuf::FileDescriptor;
using Fields = google::protobuf::UnknownFieldSet;

// The numbers of the fields in grpc/reflection/v1/reflection.proto.
enum Question {
  kFileNamed = 3,
  kFileWithSymbol = 4,
  kExtensionsOf = 6,
  kListServices = 7
};
enum Answer {
  kOriginalRequest = 2,
  kFiles = 4,
  kExtensions = 5,
  kServices = 6,
  kError = 7
};

std::string Encoded(const Fields& fields) {
  std::string bytes;
  std::ignore = fields.SerializeToString(&bytes);
  return bytes;
}

std::string InFirstField(absl::string_view value) {
  Fields message;
  message.AddLengthDelimited(1, value);
  return Encoded(message);
}

std::string WithImports(const FileDescriptor& file) {
  google::protobuf::FileDescriptorProto proto;
  file.CopyTo(&proto);
  std::string files = InFirstField(proto.SerializeAsString());
  for (int i = 0; i < file.dependency_count(); ++i)
    files += WithImports(*file.dependency(i));
  return files;
}

// gRPC implements this service, but does not describe it.
constexpr char kHealthService[] = "grpc.health.v1.Health";
constexpr char kHealthFile[] = R"(
  name: "grpc/health/v1/health.proto" package: "grpc.health.v1" syntax: "proto3"
  message_type { name: "HealthCheckRequest"
    field { name: "service" number: 1 label: LABEL_OPTIONAL type: TYPE_STRING } }
  message_type { name: "HealthCheckResponse"
    field { name: "status" number: 1 label: LABEL_OPTIONAL type_name: "ServingStatus" }
    enum_type { name: "ServingStatus"
      value { name: "UNKNOWN" number: 0 } value { name: "SERVING" number: 1 }
      value { name: "NOT_SERVING" number: 2 } value { name: "SERVICE_UNKNOWN" number: 3 } } }
  service { name: "Health"
    method { name: "Check" input_type: "HealthCheckRequest" output_type: "HealthCheckResponse" }
    method { name: "Watch" input_type: "HealthCheckRequest" output_type: "HealthCheckResponse"
             server_streaming: true } })";

const google::protobuf::DescriptorPool& PoolWithHealth() {
  static const auto* const pool = [] {
    auto* made = new google::protobuf::DescriptorPool(&ProtoPool());
    google::protobuf::FileDescriptorProto file;
    if (google::protobuf::TextFormat::ParseFromString(kHealthFile, &file))
      made->BuildFile(file);
    return made;
  }();
  return *pool;
}

std::pair<Answer, std::string> AnswerTo(const Fields& request) {
  const auto& pool = PoolWithHealth();
  for (int i = 0; i < request.field_count(); ++i) {
    const auto& field = request.field(i);
    if (field.type() != field.TYPE_LENGTH_DELIMITED) continue;
    const std::string name(field.length_delimited());
    if (field.number() == kListServices)
      return {kServices, InFirstField(InFirstField(kServiceName)) +
                             InFirstField(InFirstField(kHealthService))};
    if (field.number() == kExtensionsOf && pool.FindMessageTypeByName(name))
      return {kExtensions, InFirstField(name)};
    const FileDescriptor* file = field.number() == kFileNamed
                                     ? pool.FindFileByName(name)
                                 : field.number() == kFileWithSymbol
                                     ? pool.FindFileContainingSymbol(name)
                                     : nullptr;
    if (file != nullptr) return {kFiles, WithImports(*file)};
  }
  Fields error;
  error.AddVarint(1, static_cast<int>(absl::StatusCode::kNotFound));
  error.AddLengthDelimited(
      2, absl::string_view("The server has no such file or symbol."));
  return {kError, Encoded(error)};
}

void Reflect(MessageStream& stream) {
  for (absl::Cord bytes; stream.Read(bytes);) {
    Fields request, reply;
    if (!request.ParseFromString(bytes.Flatten()))
      Refuse("These ", bytes.size(),
             " bytes are not a ServerReflectionRequest.");
    const auto [kind, answer] = AnswerTo(request);
    reply.AddLengthDelimited(kOriginalRequest, bytes.Flatten());
    reply.AddLengthDelimited(kind, answer);
    if (!stream.Write(CopyOf(Encoded(reply)), false)) break;
  }
}

}  // namespace

std::vector<Method> ReflectionMethods() {
  const auto serve = [](MessageStream& stream) {
    return Guarded([&] { Reflect(stream); });
  };
  const std::string method = ".ServerReflection/ServerReflectionInfo";
  return {{"/grpc.reflection.v1" + method, serve},
          {"/grpc.reflection.v1alpha" + method, serve}};
}

}  // namespace carls
