#pragma once

#include <utility>
#include <vector>

#include "grpcpp/server_context.h"
#include "grpcpp/support/proto_buffer_reader.h"
#include "grpcpp/support/proto_buffer_writer.h"
#include "grpcpp/support/sync_stream.h"
#include "kernels/service/transport.h"

namespace carls {

// Each side pings the other, and hangs up after kLongestSilence.
inline constexpr int kPingEveryMs = 10'000;
inline constexpr int kPingTimeoutMs =
    absl::ToInt64Milliseconds(kLongestSilence) - kPingEveryMs;
inline constexpr std::pair<const char*, int> kSharedSettings[] = {
    {GRPC_ARG_KEEPALIVE_TIME_MS, kPingEveryMs},
    {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPingTimeoutMs},
    {"grpc.http2.ping_timeout_ms", kPingTimeoutMs},
    {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
    {GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, kPingEveryMs / 2},
    // These let HTTP/2 move a large message in few frames, and without waiting.
    {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, (1 << 24) - 1},
    {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 8 << 20},
    {GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, kMaxMessageBytes},
};

inline constexpr char kTokenHeader[] = "authorization";
inline std::string TokenValue(const std::string& token) {
  return "Bearer " + token;
}

// Empty if the call has none of this name.
inline absl::string_view MetadataOf(const grpc::ServerContext& context,
                                    const char* name) {
  const auto found = context.client_metadata().find(name);
  if (found == context.client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

// A MessageStream over one of gRPC's, which copies no large message.
template <class Inner>
class CordStream final : public MessageStream {
 public:
  explicit CordStream(Inner& inner, const grpc::ServerContext* served = nullptr)
      : inner_(inner), served_(served) {}

  bool IsCancelled() const override {
    return served_ != nullptr && served_->IsCancelled();
  }

  absl::string_view UserAgent() const override {
    return MetadataOf(*served_, "user-agent");
  }

  // Whether a read or a write has failed.
  bool ended() const { return ended_; }

  bool Read(absl::Cord& message) override {
    grpc::ByteBuffer buffer;
    message.Clear();
    return Note(
        inner_.Read(&buffer) &&
        grpc::ProtoBufferReader(&buffer).ReadCord(&message, buffer.Length()));
  }

  bool Write(const absl::Cord& message, bool last) override {
    grpc::ByteBuffer buffer;
    grpc::ProtoBufferWriter(&buffer, message.size(), message.size())
        .WriteCord(message);
    return Note(
        inner_.Write(buffer, last ? grpc::WriteOptions().set_last_message()
                                  : grpc::WriteOptions()));
  }

 private:
  bool Note(bool passed) {
    ended_ |= !passed;
    return passed;
  }

  Inner& inner_;
  const grpc::ServerContext* const served_;
  bool ended_ = false;
};

std::unique_ptr<Listener> Listen(const ListenerOptions& options,
                                 std::vector<Method> methods);

}  // namespace carls
