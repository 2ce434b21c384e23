#include "kernels/server/handlers.h"

#include <atomic>
#include <utility>
#include <variant>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "kernels/io/guarded.h"
#include "kernels/service/reflection.h"
#include "kernels/service/wire.h"

namespace carls {

namespace {

// A client in another language need not name its protocol. Our own earlier ones
// did not either, but they are written in C++ and always send an id.
absl::Status CheckClient(const ServerCall& call, const pb::Header& header) {
  if (header.protocol != 0) return CheckProtocols(kProtocol, header.protocol);
  const bool is_ours = header.client != 0 &&
                       absl::StrContains(call.stream.UserAgent(), "grpc-c++/");
  return is_ours ? CheckProtocols(kProtocol, kFirstProtocol) : absl::OkStatus();
}

// A call of one request and one reply, as service/wire.h describes it.
template <class Call>
absl::Status Handle(Rpc<Call>, const ServerCall& served, HostedTable& table,
                    typename Rpc<Call>::Request& request) {
  if (std::is_same_v<Call, calls::Slots> && table.is_replica())
    return absl::FailedPreconditionError(
        "A server that follows an archive keeps no optimizer state.");
  Call call = {};
  typename Rpc<Call>::Reply reply;
  Codec codec(Codec::Mode::kRead, table.options());
  Carry(codec, call, request);
  CARLS_RETURN_IF_ERROR(codec.status());
  codec.mode = Codec::Mode::kReserve;
  Carry(codec, call, reply);
  CARLS_RETURN_IF_ERROR(codec.status());

  const auto run = [&](int64_t) {
    return table.store().Run(call, served.threads);
  };
  int64_t* answer = nullptr;
  if constexpr (std::is_same_v<Call, calls::Prune>) answer = &call.removed;
  if constexpr (std::is_same_v<Call, calls::Tag>) answer = &call.skipped;
  CARLS_RETURN_IF_ERROR(calls::kWrites<Call>
                            ? table.Write(request.header.client,
                                          request.header.sequence, run, answer)
                            : run(0));

  codec.mode = Codec::Mode::kWrite;
  codec.last_removal = table.store().LastRemoval();
  Carry(codec, call, reply);
  CARLS_RETURN_IF_ERROR(codec.status());
  return served.Send(reply);
}

// Also tells what the store does not know.
absl::Status Handle(Rpc<calls::Describe>, const ServerCall& call,
                    HostedTable& table, pb::TableRequest&) {
  return call.Send(table.Describe());
}

template <class Call>
absl::Status OnTable(const ServerCall& call) {
  CARLS_ASSIGN_OR_RETURN(auto request,
                         call.Receive<typename Rpc<Call>::Request>());
  CARLS_RETURN_IF_ERROR(CheckClient(call, request.header));
  CARLS_ASSIGN_OR_RETURN(
      const Catalog::Entry table,
      call.catalog.Find(request.header.table, request.header.table_id));
  CARLS_RETURN_IF_ERROR(table->CheckAcknowledged(request.header));
  return Handle(Rpc<Call>(), call, *table, request);
}

absl::Status Greet(const ServerCall& call) {
  CARLS_RETURN_IF_ERROR(call.Receive<pb::Empty>().status());
  return call.Send(pb::Greeting{kProtocol});
}

absl::Status List(const ServerCall& call) {
  CARLS_RETURN_IF_ERROR(call.Receive<pb::Empty>().status());
  for (const Catalog::Entry& table : call.catalog.All())
    CARLS_RETURN_IF_ERROR(call.Send(table->Describe(), false));
  return absl::OkStatus();
}

absl::Status Open(const ServerCall& call) {
  CARLS_ASSIGN_OR_RETURN(const auto request, call.Receive<pb::OpenRequest>());
  CARLS_RETURN_IF_ERROR(CheckClient(call, request.header));
  CARLS_ASSIGN_OR_RETURN(
      const Catalog::Entry table,
      call.catalog.Open(request.header.table, request.config));
  return call.Send(table->Describe());
}

absl::Status Drop(const ServerCall& call) {
  CARLS_ASSIGN_OR_RETURN(const auto request, call.Receive<pb::TableRequest>());
  CARLS_RETURN_IF_ERROR(CheckClient(call, request.header));
  CARLS_RETURN_IF_ERROR(
      call.catalog.Drop(request.header.table, request.header.table_id));
  ReleaseFreedMemory();
  return call.Send(pb::Empty());
}

// One of the calls of a Together.
class PartStream final : public MessageStream {
 public:
  PartStream(const MessageStream& whole, absl::Span<const pb::Part> requests,
             pb::Part& reply)
      : whole_(whole), requests_(requests), reply_(reply) {}

  bool Read(absl::Cord& message) override {
    if (requests_.empty()) return false;
    message = requests_.front().message.bytes;
    requests_.remove_prefix(1);
    return true;
  }
  bool Write(const absl::Cord& message, bool) override {
    reply_.message.bytes = message;
    return true;
  }
  absl::string_view UserAgent() const override { return whole_.UserAgent(); }

 private:
  const MessageStream& whole_;
  absl::Span<const pb::Part> requests_;
  pb::Part& reply_;
};

absl::Status HandlePart(absl::string_view method, const ServerCall& call) {
  if (method == Rpc<calls::Apply>::kName) return OnTable<calls::Apply>(call);
  if (method == Rpc<calls::Pool>::kName) return OnTable<calls::Pool>(call);
  return absl::InvalidArgumentError(
      absl::StrCat("A part's method is \"", method.substr(0, 64),
                   "\", but must be Apply or Pool."));
}

absl::Status Together(const ServerCall& call) {
  CARLS_ASSIGN_OR_RETURN(const auto request, call.Receive<pb::Parts>());
  const absl::Span<const pb::Part> parts = request.parts;
  // Each call's first part, and the first call of each chain that runs in turn.
  std::vector<size_t> calls, chains;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i > 0 && parts[i].method.empty()) continue;
    if (i == 0 || parts[i].independent) chains.push_back(calls.size());
    calls.push_back(i);
  }
  CARLS_RETURN_IF_ERROR(
      CheckRange("The number of calls", calls.size(), 0, kMaxCount));
  pb::Parts replies = {std::vector<pb::Part>(calls.size())};
  chains.push_back(calls.size());
  calls.push_back(parts.size());
  std::atomic<int64_t> bytes = 0;
  std::vector<absl::Status> results(chains.size() - 1);
  call.threads.For(results.size(), 1, [&](size_t chain, size_t) {
    for (size_t c = chains[chain]; c < chains[chain + 1] && results[chain].ok();
         ++c) {
      if (results[chain] = CheckMessageSize(bytes, "The reply");
          !results[chain].ok())
        return;
      pb::Part& reply = replies.parts[c];
      PartStream stream(
          call.stream, parts.subspan(calls[c], calls[c + 1] - calls[c]), reply);
      const absl::Status status = Guarded([&] {
        return HandlePart(parts[calls[c]].method,
                          {stream, call.catalog, call.threads});
      });
      // The client will send that one again, so no later one may pass it.
      if (IsUnanswered(status)) results[chain] = status;
      reply.code = status.raw_code();
      reply.error = status.message();
      bytes += reply.message.bytes.size() + reply.error.size();
    }
  });
  for (const absl::Status& result : results) CARLS_RETURN_IF_ERROR(result);
  return call.Send(replies);
}

using Handler = absl::Status (*)(const ServerCall&);

template <class... Calls>
std::vector<std::pair<const char*, Handler>> HandlersOf(
    std::variant<Calls*...>) {
  return {{Rpc<calls::Greet>::kName, Greet},
          {Rpc<calls::List>::kName, List},
          {Rpc<calls::Open>::kName, Open},
          {Rpc<calls::Drop>::kName, Drop},
          {Rpc<calls::Together>::kName, Together},
          {Rpc<Calls>::kName, OnTable<Calls>}...};
}

}  // namespace

std::vector<Method> ServiceMethods(Catalog& catalog, CallTally& tally,
                                   const Threads& threads) {
  std::vector<Method> methods = ReflectionMethods();
  for (const auto& entry : HandlersOf(calls::Any())) {
    const auto serve = [entry, &catalog, &tally,
                        &threads](MessageStream& stream) {
      const absl::Time start = absl::Now();
      Cancellation cancellation([&] { return stream.IsCancelled(); });
      const absl::Status status = Guarded([&] {
        return entry.second({stream, catalog, threads.With(&cancellation)});
      });
      Guarded([&] {
        tally.Note(entry.first, status.code(),
                   absl::ToDoubleSeconds(absl::Now() - start));
        return absl::OkStatus();
      }).IgnoreError();
      return status;
    };
    methods.push_back({entry.first, serve});
  }
  return methods;
}

}  // namespace carls
