#include "kernels/server/handlers.h"

#include <atomic>
#include <utility>
#include <variant>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "kernels/platform/guarded.h"
#include "kernels/service/reflection.h"
#include "kernels/service/wire.h"

namespace carls {

namespace {

// A client in another language need not name its protocol. Our own earlier ones
// did not either, but they are written in C++ and always send an id.
void CheckClient(const ServerCall& call, const pb::Header& header) {
  if (header.protocol != 0) return CheckProtocols(kProtocol, header.protocol);
  const bool is_ours = header.client != 0 &&
                       absl::StrContains(call.stream.UserAgent(), "grpc-c++/");
  if (is_ours) CheckProtocols(kProtocol, kFirstProtocol);
}

// A call of one request and one reply, as service/wire.h describes it.
template <class Call>
void Handle(Rpc<Call>, const ServerCall& served, HostedTable& table,
            typename Rpc<Call>::Request& request) {
  if (std::is_same_v<Call, calls::Slots> && table.is_replica())
    Fail(Code::kFailedPrecondition,
         "A server that follows an archive keeps no optimizer state.");
  Call call = {};
  typename Rpc<Call>::Reply reply;
  Codec codec(Codec::Mode::kRead, table.options());
  Carry(codec, call, request);
  codec.mode = Codec::Mode::kReserve;
  Carry(codec, call, reply);

  const auto run = [&](int64_t) { table.store().Run(call, served.threads); };
  int64_t* answer = nullptr;
  if constexpr (std::is_same_v<Call, calls::Prune>) answer = &call.removed;
  if constexpr (std::is_same_v<Call, calls::Tag>) answer = &call.skipped;
  calls::kWrites<Call>
      ? table.Write(request.header.client, request.header.sequence, run, answer)
      : run(0);

  codec.mode = Codec::Mode::kWrite;
  codec.last_removal = table.store().LastRemoval();
  Carry(codec, call, reply);
  served.Send(reply);
}

// Also tells what the store does not know.
void Handle(Rpc<calls::Describe>, const ServerCall& call, HostedTable& table,
            pb::TableRequest&) {
  call.Send(table.Describe());
}

template <class Call>
void OnTable(const ServerCall& call) {
  auto request = call.Receive<typename Rpc<Call>::Request>();
  CheckClient(call, request.header);
  const Catalog::Entry table =
      call.catalog.Find(request.header.table, request.header.table_id);
  table->CheckAcknowledged(request.header);
  Handle(Rpc<Call>(), call, *table, request);
}

void Greet(const ServerCall& call) {
  call.Receive<pb::Empty>();
  call.Send(pb::Greeting{kProtocol});
}

void List(const ServerCall& call) {
  call.Receive<pb::Empty>();
  for (const Catalog::Entry& table : call.catalog.All())
    call.Send(table->Describe(), false);
}

void Open(const ServerCall& call) {
  const auto request = call.Receive<pb::OpenRequest>();
  CheckClient(call, request.header);
  call.Send(
      call.catalog.Open(request.header.table, request.config)->Describe());
}

void Drop(const ServerCall& call) {
  const auto request = call.Receive<pb::TableRequest>();
  CheckClient(call, request.header);
  call.catalog.Drop(request.header.table, request.header.table_id);
  ReleaseFreedMemory();
  call.Send(pb::Empty());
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

void HandlePart(absl::string_view method, const ServerCall& call) {
  if (method == Rpc<calls::Apply>::kName) return OnTable<calls::Apply>(call);
  if (method == Rpc<calls::Pool>::kName) return OnTable<calls::Pool>(call);
  Refuse("A part's method is \"", method.substr(0, 64),
         "\", but must be Apply or Pool.");
}

void Together(const ServerCall& call) {
  const auto request = call.Receive<pb::Parts>();
  const absl::Span<const pb::Part> parts = request.parts;
  // Each call's first part, and the first call of each chain that runs in turn.
  std::vector<size_t> calls, chains;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i > 0 && parts[i].method.empty()) continue;
    if (i == 0 || parts[i].independent) chains.push_back(calls.size());
    calls.push_back(i);
  }
  CheckRange("The number of calls", calls.size(), 0, kMaxCount);
  pb::Parts replies = {std::vector<pb::Part>(calls.size())};
  chains.push_back(calls.size());
  calls.push_back(parts.size());
  std::atomic<int64_t> bytes = 0;
  const auto run_chain = [&](size_t chain) {
    for (size_t c = chains[chain]; c < chains[chain + 1]; ++c) {
      CheckMessageSize(bytes, "The reply");
      pb::Part& reply = replies.parts[c];
      PartStream stream(
          call.stream, parts.subspan(calls[c], calls[c + 1] - calls[c]), reply);
      const absl::Status status = Guarded([&] {
        HandlePart(parts[calls[c]].method,
                   {stream, call.catalog, call.threads});
      });
      // The client will send that one again, so no later one may pass it.
      if (IsUnanswered(status)) Raise(status);
      reply.code = status.raw_code();
      reply.error = status.message();
      bytes += reply.message.bytes.size() + reply.error.size();
    }
  };
  Raise(call.threads.TryEach(chains.size() - 1, 1, run_chain));
  call.Send(replies);
}

using Handler = void (*)(const ServerCall&);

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
        entry.second({stream, catalog, threads.With(&cancellation)});
      });
      Guarded([&] {
        tally.Note(entry.first, status.code(),
                   absl::ToDoubleSeconds(absl::Now() - start));
      }).IgnoreError();
      return status;
    };
    methods.push_back({entry.first, serve});
  }
  return methods;
}

}  // namespace carls
