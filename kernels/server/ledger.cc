#include "kernels/server/ledger.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/limits.h"
#include "kernels/base/status.h"
#include "kernels/io/files.h"
#include "kernels/service/codec.h"

namespace carls {
namespace {

absl::Status Carry(Codec::Mode mode, Ledger& ledger, pb::Ledger& message) {
  const TableOptions unused;
  Codec codec(mode, unused);
  codec.Value(message.table_id, ledger.table_id);
  codec.Array(message.writes, ledger.writes);
  codec.Array(message.removals, ledger.removals.entries);
  codec.Value(message.forgotten_removals, ledger.removals.forgotten);
  codec.Value(message.position, ledger.position);
  return codec.status();
}

}  // namespace

pb::Ledger MessageOf(Ledger ledger) {
  pb::Ledger message;
  Carry(Codec::Mode::kWrite, ledger, message)
      .IgnoreError();  // Only reads fail.
  return message;
}

absl::StatusOr<Ledger> LedgerOf(pb::Ledger message) {
  Ledger ledger;
  CARLS_RETURN_IF_ERROR(Carry(Codec::Mode::kRead, ledger, message));
  // Numbers must have room to rise.
  CARLS_RETURN_IF_ERROR(
      CheckRange("position", ledger.position, 0, kLargestCount));
  return ledger;
}

absl::Status WriteLedger(const std::string& path, Ledger ledger) {
  const std::string bytes(Serialize(MessageOf(std::move(ledger))));
  return WriteAtomically(path, [&](ByteSink sink) {
    return RecordWriter(sink, {}).Write({bytes});
  });
}

absl::StatusOr<Ledger> ReadLedger(const std::string& path) {
  CARLS_ASSIGN_OR_RETURN(const auto file, OpenFile(path));
  const auto read = [&]() -> absl::StatusOr<Ledger> {
    uint64_t end = 0;
    CARLS_ASSIGN_OR_RETURN(const std::string bytes, ReadNext(*file, end));
    CARLS_ASSIGN_OR_RETURN(auto message, Parse<pb::Ledger>(absl::Cord(bytes)));
    if (end != file->size()) return absl::DataLossError("");
    return LedgerOf(message);
  };
  absl::StatusOr<Ledger> ledger = read();
  if (ledger.ok()) return ledger;
  return absl::DataLossError(
      absl::StrCat(path,
                   " is damaged. It holds no rows: without it the server "
                   "starts, and clients must open the table anew."));
}

}  // namespace carls
