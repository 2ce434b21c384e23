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

// Serves as Connection::Send.
absl::Status SendAll(absl::Span<const absl::Cord> requests,
                     MessageStream& stream);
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
  // Takes each reply. There is no retry once it has been called.
  using Receive = absl::FunctionRef<absl::Status(const absl::Cord&)>;

  // Contacts nobody yet.
  static absl::StatusOr<std::unique_ptr<Connection>> Create(
      const std::string& address, const Credentials& credentials);

  absl::Status Call(absl::string_view method, Send send, Receive receive,
                    TimeLimits limits, Cancellation* cancellation) const;
  // Sends one request, and gives each reply to `take`. There must be one,
  // unless `may_be_empty`.
  template <class Method, class Take>
  absl::Status Ask(const typename Method::Request& request, const Take& take,
                   TimeLimits limits, Cancellation* cancellation,
                   bool may_be_empty = false) const {
    const absl::Cord bytes = Serialize(request);
    bool complete = may_be_empty;
    CARLS_RETURN_IF_ERROR(Call(
        Method::kName,
        [&](MessageStream& stream) { return SendAll({&bytes, 1}, stream); },
        [&](const absl::Cord& sent) -> absl::Status {
          CARLS_ASSIGN_OR_RETURN(auto reply,
                                 Parse<typename Method::Reply>(sent));
          complete = true;
          return take(reply);
        },
        limits, cancellation));
    return complete ? absl::OkStatus() : WithAddress(StreamEnded());
  }

  // The same, for a method of one reply.
  template <class Method>
  absl::StatusOr<typename Method::Reply> AskOnce(
      const typename Method::Request& request, TimeLimits limits,
      Cancellation* cancellation) const {
    typename Method::Reply answer;
    const auto take = [&](auto& reply) {
      answer = std::move(reply);
      return absl::OkStatus();
    };
    CARLS_RETURN_IF_ERROR(Ask<Method>(request, take, limits, cancellation));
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

  absl::Status Unreachable(const absl::Status& last,
                           absl::Duration tried) const;

  const std::string address_;
  const std::unique_ptr<Channel> channel_;
};

}  // namespace carls
