// All that the service needs of gRPC. kernels/grpc implements it in a library
// of its own, as not every build of TensorFlow has gRPC to link to.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/time/time.h"
#include "kernels/base/cancellation.h"

namespace carls {

// Raise it when the two ends would read a message differently.
inline constexpr int64_t kProtocol = 3;
// That of the releases whose servers, or whose clients, name none.
inline constexpr int64_t kFirstProtocol = 1;
// Unimplemented unless they are the same. The error says which end to upgrade.
void CheckProtocols(int64_t server, int64_t client);

inline constexpr absl::string_view kServiceName = "carls.service.Tables";
inline constexpr int64_t kMaxMessageBytes = 1 << 30;
// A call on a connection that has been silent for this long fails.
inline constexpr absl::Duration kLongestSilence = absl::Seconds(25);

// Whether a call that failed so may have reached the server all the same.
inline bool IsUnanswered(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ||
         absl::IsCancelled(status);
}

// One side of one call. Both return false once nothing more can pass.
class MessageStream {
 public:
  virtual ~MessageStream() = default;
  virtual bool Read(absl::Cord& message) = 0;
  virtual bool Write(const absl::Cord& message, bool last) = 0;
  // Whether the other side has given up. Safe to call from many threads.
  virtual bool IsCancelled() const { return false; }
  // On a server, what the client's gRPC calls itself.
  virtual absl::string_view UserAgent() const { return ""; }
};

struct ChannelOptions {
  std::string address;
  std::string token;
  bool tls = false;
  // PEM. If empty, the system's.
  std::string root_certificates;
};

// Why a call that ended in Unavailable got no answer.
enum class Outage {
  kPassing,  // It may be over soon.
  kSilence,  // The same, but it began kLongestSilence ago.
  kLasting,  // The server's certificate is not to be trusted.
};

class Channel {
 public:
  struct Result {
    absl::Status status;
    Outage outage = Outage::kPassing;
  };

  virtual ~Channel() = default;

  // One attempt. The status is that of `talk`, unless the stream ended first
  // and the server or the network says why.
  virtual Result Call(absl::string_view method, absl::Time deadline,
                      Cancellation& cancellation,
                      absl::FunctionRef<absl::Status(MessageStream&)> talk) = 0;
  virtual bool IsConnected() = 0;
};

struct ListenerOptions {
  std::string address;
  std::string token;
  // PEM. If empty, there is no TLS.
  std::string certificate;
  std::string private_key;
};

struct Method {
  // Within kServiceName, unless it is a whole path that starts with a slash.
  std::string name;
  // Runs on a thread of its own, once the token is checked. Does not throw.
  std::function<absl::Status(MessageStream&)> handle;
};

// Its end lets calls finish for a moment, cancels the rest, and waits for them.
class Listener {
 public:
  virtual ~Listener() = default;
  virtual int port() const = 0;
  // What its health check says. Safe to call from many threads.
  virtual void SetHealthy(bool) {}
};

struct Transport {
  std::unique_ptr<Channel> (*connect)(const ChannelOptions&);
  // Null if it cannot listen.
  std::unique_ptr<Listener> (*listen)(const ListenerOptions&,
                                      std::vector<Method>);
};

// Unless it is null, it takes the place of gRPC in the whole process.
inline std::atomic<const Transport*> substitute_transport = nullptr;

// Loads the library, which exports a Transport named kCarlsTransport.
const Transport* LoadTransport();

}  // namespace carls
