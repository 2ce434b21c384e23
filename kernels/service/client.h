#ifndef CARLS_KERNELS_SERVICE_CLIENT_H_
#define CARLS_KERNELS_SERVICE_CLIENT_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/config/proto.h"
#include "kernels/service/access.h"
#include "kernels/service/messages.h"
#include "kernels/service/transport.h"

namespace carls {

// An empty request for a method of the service.
Proto NewRequest(absl::string_view method);

// Whether a call that failed so may have reached the server all the same.
bool IsUnanswered(const absl::Status& status);

// Calls to one server, with deadlines and bounded retries. Safe to call from
// many threads. Every error names the address.
class Client {
 public:
  // Writes a call's requests, and may be asked to do so again.
  using Send = absl::FunctionRef<absl::Status(MessageStream&)>;
  // Takes each reply. There is no retry once it has been called.
  using Receive = absl::FunctionRef<absl::Status(const Proto&)>;

  struct Patience {
    // For a call, its retries included.
    absl::Duration timeout = absl::InfiniteDuration();
    // For a server that cannot be reached.
    absl::Duration outage = absl::Seconds(30);
  };

  // Contacts nobody yet.
  static absl::StatusOr<std::unique_ptr<Client>> Create(
      const std::string& address, const Credentials& credentials);

  absl::Status Call(absl::string_view method, Send send, Receive receive,
                    Patience patience, Cancellation* cancellation) const;
  // For one request and any number of replies.
  absl::Status Ask(absl::string_view method, const Proto& request,
                   Receive receive, Patience patience,
                   Cancellation* cancellation) const;
  // For one request and one reply.
  absl::StatusOr<Proto> Call(absl::string_view method, const Proto& request,
                             Patience patience,
                             Cancellation* cancellation) const;

  absl::StatusOr<std::vector<TableInfo>> List(
      Patience patience, Cancellation* cancellation = nullptr) const;

  // Adds the address to an error.
  absl::Status Blame(const absl::Status& status) const;

 private:
  Client(std::string address, std::unique_ptr<Channel> channel)
      : address_(std::move(address)), channel_(std::move(channel)) {}

  absl::Status Unreachable(const absl::Status& last,
                           absl::Duration tried) const;

  const std::string address_;
  const std::unique_ptr<Channel> channel_;
};

// Serves as Client::Send.
absl::Status SendAll(absl::Span<const absl::Cord> requests,
                     MessageStream& stream);
// What Send returns when its stream has ended. The true cause replaces it.
absl::Status StreamEnded();

}  // namespace carls

#endif  // CARLS_KERNELS_SERVICE_CLIENT_H_
