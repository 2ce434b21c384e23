#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "kernels/platform/clock.h"
#include "kernels/service/transport.h"

namespace carls::test {

using Messages = std::vector<std::string>;

// With DeadlineExceeded, the client waits until its deadline. With
// Outage::kSilence, it waits for kLongestSilence.
struct Answer {
  absl::Status status;
  Messages replies = {};
  Outage outage = Outage::kPassing;
};

// The process's transport while it lives. It has room for one server, whose
// methods run on their callers' threads.
class MemoryNetwork {
 public:
  MemoryNetwork() {
    current_ = this;
    substitute_transport = &kTransport;
  }
  ~MemoryNetwork() { substitute_transport = nullptr; }

  Answer Deliver(absl::string_view method, const Messages& requests,
                 absl::string_view user_agent = "") {
    const std::shared_lock lock(mutex_);
    Answer answer = {absl::UnavailableError("Nobody serves this method.")};
    ServerStream stream(requests, answer.replies, user_agent);
    for (const Method& served : methods_) {
      if (served.name == method) answer.status = served.handle(stream);
    }
    return answer;
  }

  // Unless it is null, clients call it in place of Deliver. It may be set while
  // no call is under way.
  std::function<Answer(absl::string_view method, const Messages&)> route;
  // What the server's health check would say.
  std::atomic<bool> is_healthy = true;

 private:
  struct ServerStream final : MessageStream {
    ServerStream(const Messages& requests, Messages& replies,
                 absl::string_view agent)
        : requests(requests), replies(replies), agent(agent) {}

    bool Read(absl::Cord& message) override {
      if (next == requests.size()) return false;
      message = requests[next++];
      return true;
    }
    bool Write(const absl::Cord& message, bool last) override {
      CHECK(!std::exchange(is_closed, last)) << "A reply follows the last.";
      replies.emplace_back(message);
      return true;
    }
    absl::string_view UserAgent() const override { return agent; }

    const Messages& requests;
    Messages& replies;
    const absl::string_view agent;
    size_t next = 0;
    bool is_closed = false;
  };

  // Holds the requests until the first read.
  struct ClientStream final : MessageStream {
    explicit ClientStream(absl::string_view method) : method(method) {}

    bool Write(const absl::Cord& message, bool) override {
      requests.emplace_back(message);
      return true;
    }
    bool Read(absl::Cord& message) override {
      if (!answer)
        answer = current_->route ? current_->route(method, requests)
                                 : current_->Deliver(method, requests);
      if (next == answer->replies.size()) return false;
      message = answer->replies[next++];
      return true;
    }

    const absl::string_view method;
    Messages requests;
    std::optional<Answer> answer;
    size_t next = 0;
  };

  struct MemoryChannel final : Channel {
    Result Call(absl::string_view method, absl::Time deadline,
                Cancellation& cancellation,
                absl::FunctionRef<absl::Status(MessageStream&)> talk) override {
      ClientStream stream(method);
      const absl::Status own = talk(stream);
      if (!own.ok() || !stream.answer) return {own};
      const Answer& answer = *stream.answer;
      Clock& clock = TheClock();
      if (absl::IsDeadlineExceeded(answer.status)) {
        clock.Sleep(deadline - clock.Now(), cancellation);
      } else {
        is_connected.store(!absl::IsUnavailable(answer.status),
                           std::memory_order_relaxed);
      }
      if (answer.outage == Outage::kSilence)
        clock.Sleep(kLongestSilence, cancellation);
      return {answer.status, answer.outage};
    }
    bool IsConnected() override { return is_connected; }

    std::atomic<bool> is_connected = true;
  };

  struct MemoryListener final : Listener {
    explicit MemoryListener(std::vector<Method> methods) {
      const std::lock_guard lock(current_->mutex_);
      current_->methods_ = std::move(methods);
    }
    ~MemoryListener() override {
      const std::lock_guard lock(current_->mutex_);
      current_->methods_.clear();
    }
    int port() const override { return 1; }
    void SetHealthy(bool healthy) override { current_->is_healthy = healthy; }
  };

  static inline MemoryNetwork* current_ = nullptr;
  static inline const Transport kTransport = {
      [](const ChannelOptions&) -> std::unique_ptr<Channel> {
        return std::make_unique<MemoryChannel>();
      },
      [](const ListenerOptions&,
         std::vector<Method> methods) -> std::unique_ptr<Listener> {
        return std::make_unique<MemoryListener>(std::move(methods));
      }};

  // Calls share the lock, so it does not order them and hides no race.
  std::shared_mutex mutex_;
  std::vector<Method> methods_;
};

}  // namespace carls::test
