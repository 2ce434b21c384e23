#pragma once

#include <vector>

#include "kernels/base/threads.h"
#include "kernels/server/call_tally.h"
#include "kernels/server/catalog.h"
#include "kernels/service/codec.h"
#include "kernels/service/transport.h"

namespace carls {

// The handler of each method of the service. The arguments must outlive them.
std::vector<Method> ServiceMethods(Catalog& catalog, CallTally& tally,
                                   const Threads& threads);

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

// The handlers of the calls that stream, from their first request on.
void Handle(Rpc<calls::Export>, const ServerCall& call, HostedTable& table,
            pb::ExportRequest& request);
void Handle(Rpc<calls::Apply>, const ServerCall& call, HostedTable& table,
            pb::ApplyRequest& request);
void Handle(Rpc<calls::Save>, const ServerCall& call, HostedTable& table,
            pb::SaveRequest& request);
void Handle(Rpc<calls::Restore>, const ServerCall& call, HostedTable& table,
            pb::RestoreRequest& request);

}  // namespace carls
