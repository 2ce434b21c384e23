#include "kernels/server/ledger.h"

#include <utility>

#include "kernels/base/limits.h"
#include "kernels/io/files.h"
#include "kernels/service/codec.h"

namespace carls {
namespace {

void Carry(Codec::Mode mode, Ledger& ledger, pb::Ledger& message) {
  const TableOptions unused;
  Codec codec(mode, unused);
  codec.Value(message.table_id, ledger.table_id);
  codec.Array(message.writes, ledger.writes);
  codec.Array(message.removals, ledger.removals.entries);
  codec.Value(message.forgotten_removals, ledger.removals.forgotten);
  codec.Value(message.position, ledger.position);
}

}  // namespace

pb::Ledger MessageOf(Ledger ledger) {
  pb::Ledger message;
  Carry(Codec::Mode::kWrite, ledger, message);
  return message;
}

Ledger LedgerOf(pb::Ledger message) {
  Ledger ledger;
  Carry(Codec::Mode::kRead, ledger, message);
  // Numbers must have room to rise.
  CheckRange("position", ledger.position, 0, kLargestCount);
  return ledger;
}

void WriteLedger(const std::string& path, Ledger ledger) {
  const std::string bytes(Serialize(MessageOf(std::move(ledger))));
  WriteAtomically(
      path, [&](ByteSink sink) { RecordWriter(sink, {}).Write({bytes}); });
}

std::optional<Ledger> ReadLedger(const std::string& path) {
  const auto file = OpenIfThere(path);
  if (!file) return std::nullopt;
  uint64_t end = 0;
  const std::optional<Ledger> ledger = Attempt([&] {
    const std::string bytes = ReadNext(*file, end);
    return LedgerOf(Parse<pb::Ledger>(absl::Cord(bytes)));
  });
  if (ledger && end == file->size()) return ledger;
  Fail(Code::kDataLoss, path,
       " is damaged. It holds no rows: without it the server "
       "starts, and clients must open the table anew.");
}

}  // namespace carls
