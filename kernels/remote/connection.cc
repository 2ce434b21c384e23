#include "kernels/remote/connection.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/base/random.h"
#include "kernels/platform/clock.h"
#include "kernels/service/codec.h"
#include "kernels/service/forks.h"

namespace carls {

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

absl::StatusOr<std::unique_ptr<Connection>> Connection::Create(
    const std::string& address, const Credentials& credentials) {
  CARLS_ASSIGN_OR_RETURN(const ChannelOptions options,
                         ChannelOptionsFor(address, credentials));
  CARLS_RETURN_IF_ERROR(ClaimGrpc());
  CARLS_ASSIGN_OR_RETURN(const Transport* transport, LoadTransport());
  return std::unique_ptr<Connection>(
      new Connection(address, transport->connect(options)));
}

absl::Status Connection::Retry(
    absl::string_view method, Send send,
    absl::FunctionRef<absl::Status(const absl::Cord&)> receive,
    TimeLimits limits, Cancellation* cancellation) const {
  constexpr absl::Duration kFirstPause = absl::Milliseconds(20);
  constexpr absl::Duration kLongestPause = absl::Seconds(1);
  Cancellation never;
  if (cancellation == nullptr) cancellation = &never;
  bool received = false;
  const auto talk = [&](MessageStream& stream) {
    CARLS_RETURN_IF_ERROR(send(stream));
    for (absl::Cord bytes; stream.Read(bytes);) {
      received = true;
      CARLS_RETURN_IF_ERROR(receive(bytes));
    }
    return absl::OkStatus();
  };

  Clock& clock = TheClock();
  const absl::Time start = clock.Now();
  const absl::Time deadline = start + limits.timeout;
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
      return Unreachable(refusal, clock.Now() - start);
    if (absl::IsDeadlineExceeded(status)) {
      return absl::DeadlineExceededError(
          absl::StrCat("The server at ", address_, " did not answer ", method,
                       " within timeout_ms, ",
                       absl::ToInt64Milliseconds(limits.timeout), "."));
    }
    if (!absl::IsUnavailable(status) || received) return WithAddress(status);
    refusal = status;
    const absl::Time now = clock.Now();
    // A ping that was already under way finds a silence out sooner.
    const absl::Time silent_since = std::max(start, now - kLongestSilence);
    outage_start =
        std::min(outage_start, outage == Outage::kSilence ? silent_since : now);
    const absl::Duration left =
        std::min(deadline, outage_start + limits.outage) - now;
    if (outage == Outage::kLasting) return Unreachable(status, now - start);
    const absl::Duration wait = pause * (0.5 + jitter.Uniform());
    if (clock.Sleep(std::min(wait, left), *cancellation))
      return WithAddress(absl::CancelledError("The call was cancelled."));
    if (wait >= left) return Unreachable(status, clock.Now() - start);
  }
}

absl::Status Connection::Greet(TimeLimits limits,
                               Cancellation* cancellation) const {
  auto greeting = AskOnce<calls::Greet>({}, limits, cancellation);
  if (absl::IsUnimplemented(greeting.status()))
    greeting = pb::Greeting{kFirstProtocol};
  CARLS_RETURN_IF_ERROR(greeting.status());
  return WithAddress(CheckProtocols(greeting->protocol, kProtocol));
}

absl::StatusOr<std::vector<pb::TableInfo>> Connection::List(
    TimeLimits limits, Cancellation* cancellation) const {
  std::vector<pb::TableInfo> tables;
  const auto take = [&](const pb::TableInfo& reply) {
    tables.push_back(reply);
    return absl::OkStatus();
  };
  CARLS_RETURN_IF_ERROR(
      Ask<calls::List>(Sending(pb::Empty()), take, limits, cancellation));
  return tables;
}

absl::StatusOr<pb::TableInfo> Connection::Describe(
    const std::string& table, TimeLimits limits,
    Cancellation* cancellation) const {
  auto info = AskOnce<calls::Describe>({{table}}, limits, cancellation);
  if (!absl::IsFailedPrecondition(info.status())) return info;
  return absl::NotFoundError(info.status().message());
}

absl::Status Connection::Drop(const std::string& table, TimeLimits limits,
                              Cancellation* cancellation) const {
  // By its id, so that a retry cannot drop a later table of that name.
  CARLS_ASSIGN_OR_RETURN(const auto info,
                         Describe(table, limits, cancellation));
  // It waits for a save that is under way.
  limits.timeout = absl::InfiniteDuration();
  return AskOnce<calls::Drop>({{table, info.id}}, limits, cancellation)
      .status();
}

absl::Status Connection::WithAddress(const absl::Status& status) const {
  if (status.ok()) return status;
  return absl::Status(status.code(),
                      absl::StrCat("At ", address_, ": ", status.message()));
}

absl::Status Connection::Unreachable(const absl::Status& last,
                                     absl::Duration tried) const {
  return absl::UnavailableError(
      absl::StrFormat("The server at %s could not be reached in %.1f s. Is it "
                      "running, and if it uses TLS, do the "
                      "credentials hold its root certificate? gRPC said: %s",
                      address_, absl::ToDoubleSeconds(tried), last.message()));
}

}  // namespace carls
