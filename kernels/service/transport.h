// All that the service needs of gRPC. kernels/grpc implements it in a library
// of its own, as not every build of TensorFlow has gRPC to link to.
#pragma once

#include <dlfcn.h>
#include <unistd.h>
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
#include "kernels/base/failure.h"

namespace carls {

// Raise it when the two ends would read a message differently.
inline constexpr int64_t kProtocol = 3;
// That of the releases whose servers, or whose clients, name none.
inline constexpr int64_t kFirstProtocol = 1;
// Unimplemented unless they are the same. The error says which end to upgrade.
inline void CheckProtocols(int64_t server, int64_t client) {
  if (server == client) return;
  Fail(Code::kUnimplemented, "The server has protocol ", server,
       ", and the client has protocol ", client,
       ". Upgrade carls-ops or carls-lite on the ",
       server < client ? "server" : "client",
       ", so that both have one release.");
}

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

inline const Transport* LoadGrpcLibrary() {
  Dl_info own;
  dladdr(reinterpret_cast<void*>(&LoadGrpcLibrary), &own);
  std::string path = own.dli_fname;
  path.replace(path.rfind('/') + 1, std::string::npos, "libcarls.grpc.so");
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (void* found = library ? dlsym(library, "kCarlsTransport") : nullptr)
    return static_cast<const Transport*>(found);
  Fail(Code::kUnimplemented,
       "Servers and remote tables need the gRPC in `tensorflow` 2.22, which "
       "older versions and `tensorflow-cpu` lack. Run `pip uninstall "
       "tensorflow-cpu`, then `pip install --force-reinstall "
       "'tensorflow==2.22.*'`, and install carls-ops again. Local tables work "
       "as it is. The loader said: ",
       dlerror());
}

// Loads the library, which exports a Transport named kCarlsTransport.
inline const Transport* LoadTransport() {
  if (const Transport* substitute = substitute_transport) return substitute;
  static const Transport* const loaded = LoadGrpcLibrary();
  return loaded;
}

// The process that first used gRPC, or 0. Its threads and connections do not
// survive a fork, and a child that used them would wait for ever.
inline std::atomic<pid_t> grpc_process = 0;

inline bool IsForkedFromGrpc() {
  const pid_t first = grpc_process;
  return first != 0 && first != getpid();
}

// To call before any use of gRPC.
inline void ClaimGrpc() {
  if (IsForkedFromGrpc()) {
    Fail(Code::kFailedPrecondition, "This process is a fork of process ",
         grpc_process.load(),
         ", which had used a server or a remote table, and connections do not "
         "survive a fork. Start it with "
         "multiprocessing.get_context(\"spawn\"), and make its Table there.");
  }
  if (grpc_process == 0) grpc_process = getpid();
}

}  // namespace carls
