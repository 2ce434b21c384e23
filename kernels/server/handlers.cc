#include "kernels/server/handlers.h"

#include <algorithm>
#include <atomic>
#include <string>
#include <utility>
#include <variant>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "kernels/base/limits.h"
#include "kernels/base/memory.h"
#include "kernels/platform/guarded.h"
#include "kernels/service/messages.h"
#include "kernels/service/reflection.h"

namespace carls {

namespace {

// The server's side of one call.
struct ServerCall {
  template <class Request>
  Request Receive() const {
    absl::Cord bytes;
    if (!stream.Read(bytes)) Refuse("The call lacks a request.");
    return Parse<Request>(bytes);
  }

  template <class Reply>
  void Send(const Reply& reply, bool last = true) const {
    const absl::Cord bytes = Serialize(reply);
    CheckMessageSize(bytes.size(), "The reply");
    if (!stream.Write(bytes, last))
      Fail(Code::kCancelled, "The client has gone.");
  }

  MessageStream& stream;
  Catalog& catalog;
  const Threads& threads;
};

// A client in another language need not name its protocol. Our own earlier ones
// did not either, but they are written in C++ and always send an id.
void CheckClient(const ServerCall& call, const pb::Header& header) {
  if (header.protocol != 0) return CheckProtocols(kProtocol, header.protocol);
  const bool is_ours = header.client != 0 &&
                       absl::StrContains(call.stream.UserAgent(), "grpc-c++/");
  if (is_ours) CheckProtocols(kProtocol, kFirstProtocol);
}

// A call of one request and one reply, as Wire describes it.
template <class Call>
void Handle(Rpc<Call>, const ServerCall& served, HostedTable& table,
            typename Rpc<Call>::Request& request) {
  if (std::is_same_v<Call, calls::Slots> && table.is_replica())
    Fail(Code::kFailedPrecondition,
         "A server that follows an archive keeps no optimizer state.");
  Call call = {};
  typename Rpc<Call>::Reply reply;
  Wire wire(Wire::Mode::kRead, table.options());
  wire.Carry(call, request);
  wire.mode = Wire::Mode::kReserve;
  wire.Carry(call, reply);

  const auto run = [&](int64_t) { table.store().Run(call, served.threads); };
  int64_t* answer = nullptr;
  if constexpr (std::is_same_v<Call, calls::Prune>) answer = &call.removed;
  if constexpr (std::is_same_v<Call, calls::Tag>) answer = &call.skipped;
  calls::kWrites<Call>
      ? table.Write(request.header.client, request.header.sequence, run, answer)
      : run(0);

  wire.mode = Wire::Mode::kWrite;
  wire.last_removal = table.store().LastRemoval();
  wire.Carry(call, reply);
  served.Send(reply);
}

// Also tells what the store does not know.
void Handle(Rpc<calls::Describe>, const ServerCall& call, HostedTable& table,
            pb::TableRequest&) {
  call.Send(table.Describe());
}

// Sends a copy, so that a slow client holds no writer up.
void Handle(Rpc<calls::Export>, const ServerCall& call, HostedTable& table,
            pb::ExportRequest& request) {
  Wire wire(Wire::Mode::kRead, table.options());
  const size_t row_bytes = wire.width(request.with_counts) * sizeof(float);
  Buffer<float> values;
  std::vector<std::string> keys;
  const auto allocate = [&](int64_t rows) {
    CheckMemory(rows * (row_bytes + 64.0), "A copy of the table");
    keys.resize(rows);
    return (values = Buffer<float>(rows * row_bytes / sizeof(float))).data();
  };
  calls::Export rows = {allocate,
                        [&](size_t place, Key key) { keys[place] = key; }};
  wire.Carry(rows, request);
  table.store().Run(rows, call.threads);
  wire.mode = Wire::Mode::kWrite;
  const absl::Cord all = Give(std::move(values));
  size_t end = 0;
  do {
    const size_t begin = end;
    KeyListViews tags = {{}, {0}};
    for (size_t bytes = 0; end < keys.size() && bytes < kPieceBytes; ++end) {
      bytes += row_bytes + keys[end].size();
      if (!rows.with_tags) continue;
      for (int64_t i = rows.tag_starts[end]; i < rows.tag_starts[end + 1]; ++i)
        bytes += tags.keys.emplace_back(rows.tags.keys()[i]).size();
      tags.starts.push_back(tags.keys.size());
    }
    pb::Rows reply;
    reply.cosine = rows.cosine;
    reply.temperature = rows.temperature;
    if (rows.with_counts)
      reply.counts.bytes =
          CopyOf(absl::MakeSpan(rows.counts).subspan(begin, end - begin));
    if (KeyLists lists = tags.lists(); rows.with_tags)
      wire.Lists(reply.tags.emplace(), lists, KeyType::kString);
    reply.total_rows = keys.size();
    reply.values.bytes =
        all.Subcord(begin * row_bytes, (end - begin) * row_bytes);
    const std::vector<Key> views(keys.begin() + begin, keys.begin() + end);
    Keys piece = views;
    wire.KeyArray(reply.keys, piece);
    call.Send(reply, end == keys.size());
  } while (end < keys.size());
}

void Handle(Rpc<calls::Apply>, const ServerCall& call, HostedTable& table,
            pb::ApplyRequest& first) {
  CheckRange("count", first.count, 1, kMaxCount);
  Wire wire(Wire::Mode::kRead, table.options());
  std::vector<Gradient> step;
  for (int64_t i = 0; i < first.count; ++i) {
    auto request = i == 0 ? first : call.Receive<pb::ApplyRequest>();
    Gradient& gradient = step.emplace_back();
    wire.Carry(gradient, request);
    gradient.CheckAndMeasure(table.options(), call.threads);
    // Only old files have these, and a replay would read them as those do.
    for (Term term : gradient.ref_terms) {
      if (term.vector == Term::kOwnRow)
        Refuse("A reference's vector is -1, but must be -2 or at least 0.");
    }
    // Applying it takes about as much again.
    CheckMemory(2.0 * gradient.bytes(), "This step");
    gradient.round = request.sequence.value_or(INT64_MAX);
  }
  const float scale = first.scale.value_or(1);
  CheckFinite("scale", scale);
  StepReport report;
  calls::Apply apply = {{}, scale, first.report ? &report : nullptr};
  apply.rate_factor = first.rate_factor.value_or(1);
  apply.decay = first.decay;
  const auto write = [&](int64_t last) {
    const auto is_old = [&](const Gradient& gradient) {
      return gradient.round <= last;
    };
    step.erase(std::remove_if(step.begin(), step.end(), is_old), step.end());
    apply.gradients = absl::MakeSpan(step);
    table.store().Run(apply, call.threads);
  };
  table.Write(first.header.client, first.header.sequence, write, nullptr,
              &apply);
  pb::ApplyReply reply;
  wire.mode = Wire::Mode::kWrite;
  wire.Carry(report, reply);
  call.Send(reply);
}

void Handle(Rpc<calls::Save>, const ServerCall& call, HostedTable& table,
            pb::SaveRequest& request) {
  pb::Piece piece;
  const auto sink = [&](absl::string_view bytes) {
    piece.data.bytes.Append(CopyOf(bytes));
    if (piece.data.bytes.size() >= kPieceBytes)
      call.Send(std::exchange(piece, {}), false);
  };
  calls::Save save = {{}, sink};
  Wire(Wire::Mode::kRead, table.options()).Carry(save, request);
  table.store().Run(save, call.threads);
  call.Send(piece);
}

void Handle(Rpc<calls::Restore>, const ServerCall& call, HostedTable& table,
            pb::RestoreRequest& first) {
  CheckRange("size", first.size, 0, INT64_MAX);
  // The bytes, and then the rows that are made of them.
  CheckMemory(2.0 * first.size, absl::StrCat("Restoring ", first.source));
  absl::Cord bytes = first.data.bytes;
  while (bytes.size() < static_cast<uint64_t>(first.size))
    bytes.Append(call.Receive<pb::RestoreRequest>().data.bytes);
  const auto source = OpenCord(std::move(bytes), first.source);
  calls::Restore restore = {*source, true};
  Wire(Wire::Mode::kRead, table.options()).Carry(restore, first);
  table.Write(first.header.client, first.header.sequence,
              [&](int64_t) { table.store().Run(restore, call.threads); });
  call.Send(pb::Empty());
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
