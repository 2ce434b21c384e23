// What the server's answers have in common.
#ifndef CARLS_KERNELS_SERVICE_EXCHANGE_H_
#define CARLS_KERNELS_SERVICE_EXCHANGE_H_

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/service/catalog.h"
#include "kernels/service/messages.h"
#include "kernels/service/transport.h"

namespace carls {

inline absl::Status CheckReply(double bytes) {
  CARLS_RETURN_IF_ERROR(CheckMessageSize(bytes, "The reply"));
  // Working on it takes a few times as much.
  return CheckMemory(4 * bytes, "This call");
}

// One call, from its first request on.
struct Exchange {
  absl::StatusOr<Proto> Receive() const {
    absl::Cord bytes;
    if (!stream.Read(bytes))
      return absl::InvalidArgumentError("The call lacks a request.");
    return Proto::Parse(types.request, bytes);
  }

  Proto NewReply() const { return Proto::New(types.reply); }

  absl::Status Send(const Proto& reply, bool last = true) const {
    const absl::Cord bytes = reply.Serialize();
    CARLS_RETURN_IF_ERROR(CheckMessageSize(bytes.size(), "The reply"));
    return stream.Write(bytes, last)
               ? absl::OkStatus()
               : absl::CancelledError("The client has gone.");
  }

  absl::Status SendInfo(HostedTable& table, bool last = true) const {
    const Proto reply =
        NewReply().SetInt("last_removal", table.store().LastRemoval());
    WriteInfo(table.Describe(), reply);
    return Send(reply, last);
  }

  const MethodTypes types;
  MessageStream& stream;
  Catalog& catalog;
  const Threads& threads;
};

// A call on the table that its request names.
struct TableExchange : Exchange {
  size_t dim() const { return table.options().dim; }
  KeyType key_type() const { return table.options().key_type; }
  absl::StatusOr<OwnedKeys> Keys(const char* field = "keys") const {
    return ReadKeys(request.Child(field), key_type());
  }

  // The reply to what may be a forward pass, once it has read the store.
  Proto NewStampedReply() const {
    return NewReply().SetInt("last_removal", store.LastRemoval());
  }

  // Makes a change at most once.
  absl::Status Change(
      absl::FunctionRef<absl::Status(int64_t last)> write) const {
    const Proto header = request.Child("header");
    return table.Write(header.Int("client"), header.Int("sequence"), write);
  }
  // The same, with an empty reply.
  absl::Status Write(absl::FunctionRef<absl::Status()> write) const {
    CARLS_RETURN_IF_ERROR(Change([&](int64_t) { return write(); }));
    return Send(NewReply());
  }

  const Proto& request;
  HostedTable& table;
  Store& store = table.store();
};

}  // namespace carls

#endif  // CARLS_KERNELS_SERVICE_EXCHANGE_H_
