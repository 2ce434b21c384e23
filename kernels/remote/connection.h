#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "generated/protos.h"
#include "kernels/config/proto.h"
#include "kernels/service/access.h"
#include "kernels/service/transport.h"

namespace carls {

// These two serve as Connection::Send.
void SendAll(absl::Span<const absl::Cord> requests, MessageStream& stream);
template <class Request>
auto Sending(const Request& request) {
  return [bytes = Serialize(request)](MessageStream& stream) {
    return SendAll({&bytes, 1}, stream);
  };
}
// How Send fails when its stream has ended. The true cause replaces it.
absl::Status StreamEnded();

struct TimeLimits {
  // For a call, its retries included.
  absl::Duration timeout = absl::InfiniteDuration();
  // For a server that cannot be reached.
  absl::Duration outage = absl::Seconds(30);
};

// Calls to one server, with deadlines and bounded retries. Safe to call from
// many threads. Every error names the address.
class Connection {
 public:
  // Writes a call's requests, and may be asked to do so again.
  using Send = absl::FunctionRef<void(MessageStream&)>;

  // Contacts nobody yet.
  static std::unique_ptr<Connection> Create(const std::string& address,
                                            const Credentials& credentials);

  // Gives each reply to `take`, after which there is no retry. Only a List may
  // have none.
  template <class Call, class Take>
  void Ask(Send send, const Take& take, TimeLimits limits,
           Cancellation* cancellation) const {
    bool complete = std::is_same_v<Call, calls::List>;
    const auto receive = [&](const absl::Cord& bytes) {
      auto reply = Parse<typename Rpc<Call>::Reply>(bytes);
      complete = true;
      take(reply);
    };
    Retry(Rpc<Call>::kName, send, receive, limits, cancellation);
    if (!complete) RaiseWithAddress(StreamEnded());
  }

  // The same, for a method of one request and one reply.
  template <class Call, class Reply = typename Rpc<Call>::Reply>
  Reply AskOnce(const typename Rpc<Call>::Request& request, TimeLimits limits,
                Cancellation* cancellation) const {
    Reply answer;
    const auto take = [&](Reply& reply) { answer = std::move(reply); };
    Ask<Call>(Sending(request), take, limits, cancellation);
    return answer;
  }

  // Unimplemented if the server has another protocol.
  void Greet(TimeLimits limits, Cancellation* cancellation) const;

  std::vector<pb::TableInfo> List(TimeLimits limits,
                                  Cancellation* cancellation = nullptr) const;

  // In these two, it is a NotFound if the server has no such table.
  pb::TableInfo Describe(const std::string& table, TimeLimits limits,
                         Cancellation* cancellation) const;
  void Drop(const std::string& table, TimeLimits limits,
            Cancellation* cancellation) const;

  // As Raise, but the error names the address.
  void RaiseWithAddress(const absl::Status& status) const;

 private:
  Connection(std::string address, std::unique_ptr<Channel> channel)
      : address_(std::move(address)), channel_(std::move(channel)) {}

  void Retry(absl::string_view method, Send send,
             absl::FunctionRef<void(const absl::Cord&)> receive,
             TimeLimits limits, Cancellation* cancellation) const;
  [[noreturn]] void FailUnreachable(const absl::Status& last,
                                    absl::Duration tried) const;

  const std::string address_;
  const std::unique_ptr<Channel> channel_;
};

}  // namespace carls
