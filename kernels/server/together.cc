// The handler of several calls in one.

#include <atomic>
#include <vector>

#include "kernels/base/limits.h"
#include "kernels/io/guarded.h"
#include "kernels/server/handlers.h"

namespace carls {
namespace {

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

}  // namespace

absl::Status HandleTogether(const ServerCall& call) {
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

}  // namespace carls
