#include <chrono>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/impl/service_type.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "grpcpp/support/method_handler.h"
#include "kernels/grpc/cord_stream.h"
#include "kernels/service/transport.h"
#include "openssl/crypto.h"

namespace carls {
namespace {

using grpc::ByteBuffer;

// Each call has a thread, and past this many a call is refused.
constexpr int kMostThreads = 1024;
// Clients drop a status whose text is too long.
constexpr size_t kLongestError = 2000;

// Its time depends on the length of `expected` alone.
bool HasToken(const grpc::ServerContext& context, const std::string& expected) {
  std::string given(MetadataOf(context, kTokenHeader));
  // The scheme may be in any case.
  if (absl::StartsWithIgnoreCase(given, TokenValue("")))
    given.replace(0, TokenValue("").size(), TokenValue(""));
  const bool same_size = given.size() == expected.size();
  given.resize(expected.size());
  return (CRYPTO_memcmp(given.data(), expected.data(), given.size()) == 0) &
         same_size;
}

class GrpcListener final : public Listener, private grpc::Service {
 public:
  GrpcListener(const ListenerOptions& options, std::vector<Method> methods)
      : token_(options.token), methods_(std::move(methods)) {
    for (Method& method : methods_) Add(method);
    grpc::EnableDefaultHealthCheckService(true);
    grpc::ServerBuilder builder;
    for (auto [name, value] : kSharedSettings)
      builder.AddChannelArgument(name, value);
    // Else a second server on the port would take some of the calls.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMostThreads));
    // Keeps threads between calls.
    builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, 16);
    grpc::SslServerCredentialsOptions tls;
    tls.pem_key_cert_pairs.push_back(
        {options.private_key, options.certificate});
    builder.AddListeningPort(options.address,
                             options.certificate.empty()
                                 ? grpc::InsecureServerCredentials()
                                 : grpc::SslServerCredentials(tls),
                             &port_);
    builder.RegisterService(this);
    server_ = builder.BuildAndStart();
    if (server_)
      server_->GetHealthCheckService()->SetServingStatus(
          std::string(kServiceName), true);
  }

  ~GrpcListener() override {
    if (server_)
      server_->Shutdown(std::chrono::system_clock::now() +
                        std::chrono::seconds(5));
  }

  int port() const override { return server_ ? port_ : 0; }
  void SetHealthy(bool healthy) override {
    server_->GetHealthCheckService()->SetServingStatus(healthy);
  }

 private:
  // What generated services do. gRPC keeps a pointer to the path.
  void Add(Method& method) {
    if (method.name[0] != '/')
      method.name = absl::StrCat("/", kServiceName, "/", method.name);
    const auto handle =
        [this, &method](
            grpc::Service*, grpc::ServerContext* context,
            grpc::ServerReaderWriter<ByteBuffer, ByteBuffer>* call) {
          if (!token_.empty() && !HasToken(*context, TokenValue(token_))) {
            return grpc::Status(grpc::UNAUTHENTICATED,
                                "The token is missing or wrong.");
          }
          CordStream stream(*call, context);
          const absl::Status status = method.handle(stream);
          return grpc::Status(
              static_cast<grpc::StatusCode>(status.code()),
              std::string(status.message().substr(0, kLongestError)));
        };
    AddMethod(new grpc::internal::RpcServiceMethod(
        method.name.c_str(), grpc::internal::RpcMethod::BIDI_STREAMING,
        new grpc::internal::BidiStreamingHandler<grpc::Service, ByteBuffer,
                                                 ByteBuffer>(handle, this)));
  }

  const std::string token_;
  std::vector<Method> methods_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

std::unique_ptr<Listener> Listen(const ListenerOptions& options,
                                 std::vector<Method> methods) {
  auto listener = std::make_unique<GrpcListener>(options, std::move(methods));
  if (listener->port() == 0) return nullptr;
  return listener;
}

}  // namespace carls
