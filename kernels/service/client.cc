#include "kernels/service/client.h"

#include <algorithm>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/service/forks.h"
#include "kernels/table/random.h"

namespace carls {
namespace {

constexpr absl::Duration kFirstPause = absl::Milliseconds(20);
constexpr absl::Duration kLongestPause = absl::Seconds(1);

MethodTypes Types(absl::string_view method) {
  return TypesOf(absl::StrCat(kServiceName, ".", method));
}

}  // namespace

Proto NewRequest(absl::string_view method) {
  return Proto::New(Types(method).request);
}

bool IsUnanswered(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ||
         absl::IsCancelled(status);
}

absl::Status StreamEnded() {
  return absl::InternalError("The call ended before it was complete.");
}

absl::Status SendAll(absl::Span<const absl::Cord> requests,
                     MessageStream& stream) {
  for (const absl::Cord& request : requests)
    CARLS_RETURN_IF_ERROR(CheckMessageSize(request.size(), "This request"));
  for (const absl::Cord& request : requests) {
    if (!stream.Write(request, &request == &requests.back()))
      return StreamEnded();
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Client>> Client::Create(
    const std::string& address, const Credentials& credentials) {
  CARLS_ASSIGN_OR_RETURN(const ChannelOptions options,
                         ChannelOptionsFor(address, credentials));
  CARLS_RETURN_IF_ERROR(ClaimGrpc());
  CARLS_ASSIGN_OR_RETURN(const Transport* transport, LoadTransport());
  return std::unique_ptr<Client>(
      new Client(address, transport->connect(options)));
}

absl::Status Client::Call(absl::string_view method, Send send, Receive receive,
                          Patience patience, Cancellation* cancellation) const {
  Cancellation never;
  if (cancellation == nullptr) cancellation = &never;
  const absl::string_view reply_type = Types(method).reply;
  bool received = false;
  const auto talk = [&](MessageStream& stream) {
    CARLS_RETURN_IF_ERROR(send(stream));
    for (absl::Cord bytes; stream.Read(bytes);) {
      received = true;
      CARLS_ASSIGN_OR_RETURN(const Proto reply,
                             Proto::Parse(reply_type, bytes));
      CARLS_RETURN_IF_ERROR(receive(reply));
    }
    return absl::OkStatus();
  };

  const absl::Time start = absl::Now();
  const absl::Time deadline = start + patience.timeout;
  absl::Time outage_start = absl::InfiniteFuture();
  absl::Status refusal;
  // Clients that failed together do not all come back together.
  Random jitter(absl::ToUnixNanos(start));
  for (absl::Duration pause = kFirstPause;;
       pause = std::min(2 * pause, kLongestPause)) {
    const auto [status, outage] =
        channel_->Call(method, deadline, *cancellation, talk);
    // The deadline may fall within one of an outage's attempts.
    if (absl::IsDeadlineExceeded(status) && !refusal.ok() &&
        !channel_->IsConnected())
      return Unreachable(refusal, absl::Now() - start);
    if (absl::IsDeadlineExceeded(status)) {
      return absl::DeadlineExceededError(
          absl::StrCat("The server at ", address_, " did not answer ", method,
                       " within timeout_ms, ",
                       absl::ToInt64Milliseconds(patience.timeout), "."));
    }
    if (!absl::IsUnavailable(status) || received) return Blame(status);
    refusal = status;
    const absl::Time now = absl::Now();
    outage_start = std::min(
        outage_start, outage == Outage::kSilence ? now - kLongestSilence : now);
    const absl::Duration left =
        std::min(deadline, outage_start + patience.outage) - now;
    if (outage == Outage::kLasting) return Unreachable(status, now - start);
    const absl::Duration wait = pause * (0.5 + jitter.Uniform());
    if (cancellation->Await(std::min(wait, left)))
      return Blame(absl::CancelledError("The call was cancelled."));
    if (wait >= left) return Unreachable(status, absl::Now() - start);
  }
}

absl::Status Client::Ask(absl::string_view method, const Proto& request,
                         Receive receive, Patience patience,
                         Cancellation* cancellation) const {
  const absl::Cord bytes = request.Serialize();
  return Call(
      method,
      [&](MessageStream& stream) { return SendAll({&bytes, 1}, stream); },
      receive, patience, cancellation);
}

absl::StatusOr<Proto> Client::Call(absl::string_view method,
                                   const Proto& request, Patience patience,
                                   Cancellation* cancellation) const {
  std::optional<Proto> answer;
  CARLS_RETURN_IF_ERROR(Ask(
      method, request,
      [&](const Proto& reply) {
        answer = reply;
        return absl::OkStatus();
      },
      patience, cancellation));
  if (!answer) return Blame(StreamEnded());
  return *std::move(answer);
}

absl::StatusOr<std::vector<TableInfo>> Client::List(
    Patience patience, Cancellation* cancellation) const {
  std::vector<TableInfo> tables;
  CARLS_RETURN_IF_ERROR(Ask(
      "List", NewRequest("List"),
      [&](const Proto& reply) {
        tables.push_back(ReadInfo(reply));
        return absl::OkStatus();
      },
      patience, cancellation));
  return tables;
}

absl::Status Client::Blame(const absl::Status& status) const {
  if (status.ok()) return status;
  return absl::Status(status.code(),
                      absl::StrCat("At ", address_, ": ", status.message()));
}

absl::Status Client::Unreachable(const absl::Status& last,
                                 absl::Duration tried) const {
  return absl::UnavailableError(
      absl::StrFormat("The server at %s could not be reached in %.1f s. Is it "
                      "running, and if it uses TLS, do the "
                      "credentials hold its root certificate? gRPC said: %s",
                      address_, absl::ToDoubleSeconds(tried), last.message()));
}

}  // namespace carls
