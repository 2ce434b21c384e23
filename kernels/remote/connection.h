#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "generated/protos.h"
#include "kernels/base/status.h"
#include "kernels/config/proto.h"
#include "kernels/service/access.h"
#include "kernels/service/transport.h"

namespace carls {

// These two serve as Connection::Send.
absl::Status SendAll(absl::Span<const absl::Cord> requests,
                     MessageStream& stream);
template <class Request>
auto Sending(const Request& request) {
  return [bytes = Serialize(request)](MessageStream& stream) {
    return SendAll({&bytes, 1}, stream);
  };
}
// What Send returns when its stream has ended. The true cause replaces it.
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
  using Send = absl::FunctionRef<absl::Status(MessageStream&)>;

  // Contacts nobody yet.
  static absl::StatusOr<std::unique_ptr<Connection>> Create(
      const std::string& address, const Credentials& credentials);

  // Gives each reply to `take`, after which there is no retry. Only a List may
  // have none.
  template <class Call, class Take>
  absl::Status Ask(Send send, const Take& take, TimeLimits limits,
                   Cancellation* cancellation) const {
    bool complete = std::is_same_v<Call, calls::List>;
    const auto receive = [&](const absl::Cord& bytes) -> absl::Status {
      CARLS_ASSIGN_OR_RETURN(auto reply,
                             Parse<typename Rpc<Call>::Reply>(bytes));
      complete = true;
      return take(reply);
    };
    CARLS_RETURN_IF_ERROR(
        Retry(Rpc<Call>::kName, send, receive, limits, cancellation));
    return complete ? absl::OkStatus() : WithAddress(StreamEnded());
  }

  // The same, for a method of one request and one reply.
  template <class Call, class Reply = typename Rpc<Call>::Reply>
  absl::StatusOr<Reply> AskOnce(const typename Rpc<Call>::Request& request,
                                TimeLimits limits,
                                Cancellation* cancellation) const {
    Reply answer;
    const auto take = [&](Reply& reply) {
      answer = std::move(reply);
      return absl::OkStatus();
    };
    CARLS_RETURN_IF_ERROR(
        Ask<Call>(Sending(request), take, limits, cancellation));
    return answer;
  }

  // Unimplemented if the server has another protocol.
  absl::Status Greet(TimeLimits limits, Cancellation* cancellation) const;

  absl::StatusOr<std::vector<pb::TableInfo>> List(
      TimeLimits limits, Cancellation* cancellation = nullptr) const;

  // In these two, it is a NotFound if the server has no such table.
  absl::StatusOr<pb::TableInfo> Describe(const std::string& table,
                                         TimeLimits limits,
                                         Cancellation* cancellation) const;
  absl::Status Drop(const std::string& table, TimeLimits limits,
                    Cancellation* cancellation) const;

  // Adds the address to an error.
  absl::Status WithAddress(const absl::Status& status) const;

 private:
  Connection(std::string address, std::unique_ptr<Channel> channel)
      : address_(std::move(address)), channel_(std::move(channel)) {}

  absl::Status Retry(absl::string_view method, Send send,
                     absl::FunctionRef<absl::Status(const absl::Cord&)> receive,
                     TimeLimits limits, Cancellation* cancellation) const;
  absl::Status Unreachable(const absl::Status& last,
                           absl::Duration tried) const;

  const std::string address_;
  const std::unique_ptr<Channel> channel_;
};

}  // namespace carls
