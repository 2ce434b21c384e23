#include "kernels/remote/connection.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "kernels/base/random.h"
#include "kernels/platform/clock.h"
#include "kernels/service/codec.h"
#include "kernels/service/transport.h"

namespace carls {

absl::Status StreamEnded() {
  return absl::InternalError("The call ended before it was complete.");
}

void SendAll(absl::Span<const absl::Cord> requests, MessageStream& stream) {
  for (const absl::Cord& request : requests)
    CheckMessageSize(request.size(), "This request");
  for (const absl::Cord& request : requests) {
    if (!stream.Write(request, &request == &requests.back()))
      Raise(StreamEnded());
  }
}

std::unique_ptr<Connection> Connection::Create(const std::string& address,
                                               const Credentials& credentials) {
  const ChannelOptions options = ChannelOptionsFor(address, credentials);
  ClaimGrpc();
  return std::unique_ptr<Connection>(
      new Connection(address, LoadTransport()->connect(options)));
}

void Connection::Retry(absl::string_view method, Send send,
                       absl::FunctionRef<void(const absl::Cord&)> receive,
                       TimeLimits limits, Cancellation* cancellation) const {
  constexpr absl::Duration kFirstPause = absl::Milliseconds(20);
  constexpr absl::Duration kLongestPause = absl::Seconds(1);
  Cancellation never;
  if (cancellation == nullptr) cancellation = &never;
  bool received = false;
  const auto talk = [&](MessageStream& stream) {
    return StatusOf([&] {
      send(stream);
      for (absl::Cord bytes; stream.Read(bytes);) {
        received = true;
        receive(bytes);
      }
    });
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
      FailUnreachable(refusal, clock.Now() - start);
    if (absl::IsDeadlineExceeded(status)) {
      Fail(Code::kDeadlineExceeded, "The server at ", address_,
           " did not answer ", method, " within timeout_ms, ",
           absl::ToInt64Milliseconds(limits.timeout), ".");
    }
    if (!absl::IsUnavailable(status) || received)
      return RaiseWithAddress(status);
    refusal = status;
    const absl::Time now = clock.Now();
    // A ping that was already under way finds a silence out sooner.
    const absl::Time silent_since = std::max(start, now - kLongestSilence);
    outage_start =
        std::min(outage_start, outage == Outage::kSilence ? silent_since : now);
    const absl::Duration left =
        std::min(deadline, outage_start + limits.outage) - now;
    if (outage == Outage::kLasting) FailUnreachable(status, now - start);
    const absl::Duration wait = pause * (0.5 + jitter.Uniform());
    if (clock.Sleep(std::min(wait, left), *cancellation))
      RaiseWithAddress(absl::CancelledError("The call was cancelled."));
    if (wait >= left) FailUnreachable(status, clock.Now() - start);
  }
}

void Connection::Greet(TimeLimits limits, Cancellation* cancellation) const {
  const auto ask = [&] {
    return AskOnce<calls::Greet>({}, limits, cancellation).protocol;
  };
  const int64_t protocol =
      Attempt(ask, Code::kUnimplemented).value_or(kFirstProtocol);
  RaiseWithAddress(StatusOf([&] { CheckProtocols(protocol, kProtocol); }));
}

std::vector<pb::TableInfo> Connection::List(TimeLimits limits,
                                            Cancellation* cancellation) const {
  std::vector<pb::TableInfo> tables;
  const auto take = [&](const pb::TableInfo& reply) {
    tables.push_back(reply);
  };
  Ask<calls::List>(Sending(pb::Empty()), take, limits, cancellation);
  return tables;
}

pb::TableInfo Connection::Describe(const std::string& table, TimeLimits limits,
                                   Cancellation* cancellation) const try {
  return AskOnce<calls::Describe>({{table}}, limits, cancellation);
} catch (const Failure& failure) {
  if (failure.code() != Code::kFailedPrecondition) throw;
  Fail(Code::kNotFound, failure.message());
}

void Connection::Drop(const std::string& table, TimeLimits limits,
                      Cancellation* cancellation) const {
  // By its id, so that a retry cannot drop a later table of that name.
  const auto info = Describe(table, limits, cancellation);
  // It waits for a save that is under way.
  limits.timeout = absl::InfiniteDuration();
  AskOnce<calls::Drop>({{table, info.id}}, limits, cancellation);
}

void Connection::RaiseWithAddress(const absl::Status& status) const {
  if (!status.ok())
    Fail(status.code(), "At ", address_, ": ", status.message());
}

void Connection::FailUnreachable(const absl::Status& last,
                                 absl::Duration tried) const {
  Fail(Code::kUnavailable,
       absl::StrFormat("The server at %s could not be reached in %.1f s. Is it "
                       "running, and if it uses TLS, do the "
                       "credentials hold its root certificate? gRPC said: %s",
                       address_, absl::ToDoubleSeconds(tried), last.message()));
}

}  // namespace carls
