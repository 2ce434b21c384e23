#include "sanitize/common/memory_transport.h"

#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <utility>

#include "kernels/base/cancellation.h"
#include "sanitize/common/expect.h"

namespace carls::sanitize {
namespace {

// Calls share the lock, so it does not order them and hides no race.
std::shared_mutex served_mutex;
std::vector<Method> served_methods;

class ServerStream final : public MessageStream {
 public:
  ServerStream(const Messages& incoming, Messages& outgoing)
      : incoming_(incoming), outgoing_(outgoing) {}

  bool Read(absl::Cord& message) override {
    if (next_ == incoming_.size()) return false;
    message = absl::Cord(incoming_[next_++]);
    return true;
  }

  bool Write(const absl::Cord& message, bool last) override {
    Expect(!std::exchange(closed_, last), "nothing follows the last reply");
    outgoing_.emplace_back(message);
    return true;
  }

 private:
  const Messages& incoming_;
  Messages& outgoing_;
  size_t next_ = 0;
  bool closed_ = false;
};

// Holds the requests until the first read.
class ClientStream final : public MessageStream {
 public:
  explicit ClientStream(absl::string_view method) : method_(method) {}

  bool Write(const absl::Cord& message, bool) override {
    requests_.emplace_back(message);
    return true;
  }

  bool Read(absl::Cord& message) override {
    if (!answer_) answer_ = network(method_, requests_);
    if (next_ == answer_->replies.size()) return false;
    message = absl::Cord(answer_->replies[next_++]);
    return true;
  }

  absl::Status status() const {
    return answer_ ? answer_->status : absl::OkStatus();
  }

 private:
  const absl::string_view method_;
  Messages requests_;
  std::optional<Answer> answer_;
  size_t next_ = 0;
};

class MemoryChannel final : public Channel {
 public:
  Result Call(absl::string_view method, absl::Time, Cancellation&,
              absl::FunctionRef<absl::Status(MessageStream&)> talk) override {
    ClientStream stream(method);
    const absl::Status own = talk(stream);
    return {own.ok() ? stream.status() : own};
  }

  bool IsConnected() override { return true; }
};

class MemoryListener final : public Listener {
 public:
  explicit MemoryListener(std::vector<Method> methods) {
    const std::lock_guard lock(served_mutex);
    served_methods = std::move(methods);
  }

  ~MemoryListener() override {
    const std::lock_guard lock(served_mutex);
    served_methods.clear();
  }

  int port() const override { return 1; }
};

constexpr Transport kMemoryTransport = {
    [](const ChannelOptions&) -> std::unique_ptr<Channel> {
      return std::make_unique<MemoryChannel>();
    },
    [](const ListenerOptions&,
       std::vector<Method> methods) -> std::unique_ptr<Listener> {
      return std::make_unique<MemoryListener>(std::move(methods));
    }};

}  // namespace

const Transport* transport_in_use = &kMemoryTransport;
std::function<Answer(absl::string_view, const Messages&)> network =
    CallInMemory;

Answer CallInMemory(absl::string_view method, const Messages& requests) {
  const std::shared_lock lock(served_mutex);
  Answer answer = {absl::UnavailableError("Nobody serves this method."), {}};
  ServerStream stream(requests, answer.replies);
  for (const Method& served : served_methods) {
    if (served.name == method) answer.status = served.handle(stream);
  }
  return answer;
}

}  // namespace carls::sanitize

absl::StatusOr<const carls::Transport*> carls::LoadTransport() {
  return sanitize::transport_in_use;
}
