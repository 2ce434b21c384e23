#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/impl/rpc_method.h"
#include "grpcpp/security/credentials.h"
#include "kernels/base/cancellation.h"
#include "kernels/grpc/cord_stream.h"
#include "kernels/service/transport.h"

namespace carls {
namespace {

using grpc::ByteBuffer;

std::shared_ptr<grpc::Channel> MakeChannel(const ChannelOptions& options) {
  grpc::ChannelArguments arguments;
  for (auto [name, value] : kSharedSettings) arguments.SetInt(name, value);
  // A server that is back is found within a second.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  // Despite its name, this is how long connecting may take.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 5000);
  // A new table does not inherit the backoff of an old one at its address.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // The address alone says where rows and tokens go, and the caller retries.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  grpc::SslCredentialsOptions tls;
  tls.pem_root_certs = options.root_certificates;
  return grpc::CreateCustomChannel("dns:///" + options.address,
                                   options.tls
                                       ? grpc::SslCredentials(tls)
                                       : grpc::InsecureChannelCredentials(),
                                   arguments);
}

// gRPC tells these apart by their text alone.
Channel::Result Interpret(const grpc::Status& status, bool cancelled_here) {
  const std::string& text = status.error_message();
  const auto says = [&](auto... parts) {
    return (absl::StrContainsIgnoreCase(text, parts) || ...);
  };
  auto code = static_cast<absl::StatusCode>(status.error_code());
  // A server that stops cancels its calls, or just drops them. One that is
  // too busy refuses a call before it has begun.
  if ((code == absl::StatusCode::kCancelled && !cancelled_here) ||
      (code == absl::StatusCode::kUnknown && says("stream removed")) ||
      (code == absl::StatusCode::kResourceExhausted &&
       says("Threadpool Exhausted"))) {
    code = absl::StatusCode::kUnavailable;
  }
  return {absl::Status(code, text),
          says("CERTIFICATE_VERIFY_FAILED", "hostname verification",
               "peer name", "WRONG_VERSION_NUMBER", "empty security connector",
               "failed to create secure")
              ? Outage::kLasting
          : says("ping timeout", "keepalive") ? Outage::kSilence
                                              : Outage::kPassing};
}

class GrpcChannel final : public Channel {
 public:
  explicit GrpcChannel(const ChannelOptions& options)
      : options_(options), channel_(MakeChannel(options)) {}

  Result Call(absl::string_view method, absl::Time deadline,
              Cancellation& cancellation,
              absl::FunctionRef<absl::Status(MessageStream&)> talk) override {
    grpc::ClientContext context;
    if (deadline != absl::InfiniteFuture())
      context.set_deadline(absl::ToChronoTime(deadline));
    if (!options_.token.empty())
      context.AddMetadata(kTokenHeader, TokenValue(options_.token));
    context.set_initial_metadata_corked(true);
    cancellation.SetInterrupt([&] { context.TryCancel(); });
    const absl::Cleanup forget = [&] { cancellation.SetInterrupt(nullptr); };

    // What generated stubs do. On the wire, every kind of call is this kind.
    const std::string path = absl::StrCat("/", kServiceName, "/", method);
    const grpc::internal::RpcMethod rpc(
        path.c_str(), grpc::internal::RpcMethod::BIDI_STREAMING);
    const std::shared_ptr<grpc::Channel> channel = Current();
    const std::unique_ptr<grpc::ClientReaderWriter<ByteBuffer, ByteBuffer>>
        call(grpc::internal::ClientReaderWriterFactory<
             ByteBuffer, ByteBuffer>::Create(channel.get(), rpc, &context));
    CordStream stream(*call);
    const absl::Status own = talk(stream);
    if (!own.ok() && !stream.ended()) {
      context.TryCancel();
      return {own};
    }
    for (ByteBuffer surplus; call->Read(&surplus);) {
    }
    const grpc::Status status = call->Finish();
    return status.ok() ? Result{own} : Interpret(status, cancellation.Await());
  }

  bool IsConnected() override {
    absl::MutexLock lock(mutex_);
    return channel_->GetState(false) == GRPC_CHANNEL_READY;
  }

 private:
  // gRPC may keep to a name's old address for half a minute or more. A new
  // channel looks the name up at once.
  std::shared_ptr<grpc::Channel> Current() {
    absl::MutexLock lock(mutex_);
    if (channel_->GetState(false) == GRPC_CHANNEL_TRANSIENT_FAILURE &&
        absl::Now() - made_ > absl::Seconds(1)) {
      channel_ = MakeChannel(options_);
      made_ = absl::Now();
    }
    return channel_;
  }

  const ChannelOptions options_;
  absl::Mutex mutex_;
  std::shared_ptr<grpc::Channel> channel_ ABSL_GUARDED_BY(mutex_);
  absl::Time made_ ABSL_GUARDED_BY(mutex_) = absl::Now();
};

std::unique_ptr<Channel> Connect(const ChannelOptions& options) {
  return std::make_unique<GrpcChannel>(options);
}

}  // namespace

extern "C" __attribute__((visibility("default")))
const Transport kCarlsTransport = {Connect, Listen};

}  // namespace carls
