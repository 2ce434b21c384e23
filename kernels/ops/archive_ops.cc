// Ops that write and read the files of an archive's versions, where the shards
// are. Only eager calls use them, so no stored graph holds one.

#include "kernels/io/version_files.h"
#include "kernels/ops/table_op.h"

namespace carls {
namespace {

// The other inputs have an entry for each table. See calls::Succession.
CARLS_OP(CarlsSaveVersion, LongTableOp,
         Inputs(kTables, "paths: string", "marks: int64", "since: int64",
                "spent: int64", "optimizer_state: bool"),
         Attrs(kTableCount)) {
  const size_t count = call.table_count();
  const auto paths = call.Values<tf::tstring>("paths", count);
  const auto marks = call.Values<int64_t>("marks", count),
             since = call.Values<int64_t>("since", count),
             spent = call.Values<int64_t>("spent", count);
  const auto state = call.Values<bool>("optimizer_state", count);
  std::vector<Piece> pieces;
  for (size_t t = 0; t < count; ++t)
    pieces.push_back({&call.table(t).client(),
                      paths[t],
                      {marks[t], since[t], spent[t], state[t]}});
  SavePieces(pieces, call.threads());
}

// Each table has an entry in `optimizer_state`, and a vector of paths.
CARLS_OP(CarlsRestoreJointly, TableOp,
         Inputs(kTables, "optimizer_state: bool",
                "paths: table_count * string"),
         Attrs(kTableCount)) {
  const size_t count = call.table_count();
  const auto state = call.Values<bool>("optimizer_state", count);
  std::vector<Chain> chains;
  for (size_t t = 0; t < count; ++t) {
    if (count > 1 && call.table(t).remote())
      Refuse("The tables must be local.");
    chains.push_back(
        {&call.table(t).client(), call.Strings({"paths", t}), state[t]});
  }
  RestoreChains(chains, call.threads());
}

// What names the table on its server, for all clients and through restarts. It
// is 0 for a table in this process.
CARLS_OP(CarlsServerTableId, TableOp, Inputs(kTable), Outputs("id: int64"),
         Shapes(kScalar)) {
  const RemoteStore* remote = call.table().remote();
  call.OutputScalars<int64_t>(0, remote ? remote->table_id() : 0);
}

}  // namespace
}  // namespace carls
