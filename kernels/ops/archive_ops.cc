// Ops that write and read the files of an archive's versions, where the shards
// are. Only eager calls use them, so no stored graph holds one.

#include "kernels/io/version_files.h"
#include "kernels/ops/table_op.h"

namespace carls {
namespace {

// The other inputs have an entry for each table. See calls::Succession.
REGISTER_OP("CarlsSaveVersion")
    .Input("tables: table_count * resource")
    .Input("paths: string")
    .Input("marks: int64")
    .Input("since: int64")
    .Input("spent: int64")
    .Input("optimizer_state: bool")
    .Attr("table_count: int >= 1")
    .SetShapeFn(Shapes());

CARLS_KERNEL(CarlsSaveVersion, LongTableOp) {
  const size_t count = call.table_count();
  const auto paths = call.Values<tf::tstring>(count, "paths", count);
  const auto marks = call.Values<int64_t>(count + 1, "marks", count),
             since = call.Values<int64_t>(count + 2, "since", count),
             spent = call.Values<int64_t>(count + 3, "spent", count);
  const auto state = call.Values<bool>(count + 4, "optimizer_state", count);
  std::vector<Piece> pieces;
  for (size_t t = 0; t < count; ++t)
    pieces.push_back({&call.table(t).client(),
                      paths[t],
                      {marks[t], since[t], spent[t], state[t]}});
  Raise(SavePieces(pieces, call.threads()));
}

// Each table has an entry in `optimizer_state`, and a vector of paths.
REGISTER_OP("CarlsRestoreJointly")
    .Input("tables: table_count * resource")
    .Input("optimizer_state: bool")
    .Input("paths: table_count * string")
    .Attr("table_count: int >= 1")
    .SetShapeFn(Shapes());

CARLS_KERNEL(CarlsRestoreJointly, TableOp) {
  const size_t count = call.table_count();
  const auto state = call.Values<bool>(count, "optimizer_state", count);
  std::vector<Chain> chains;
  for (size_t t = 0; t < count; ++t) {
    if (count > 1 && call.table(t).remote())
      Refuse("The tables must be local.");
    const auto paths = call.Values<tf::tstring>(count + 1 + t);
    chains.push_back(
        {&call.table(t).client(), {paths.begin(), paths.end()}, state[t]});
  }
  Raise(RestoreChains(chains, call.threads()));
}

// What names the table on its server, for all clients and through restarts. It
// is 0 for a table in this process.
REGISTER_OP("CarlsServerTableId")
    .Input("table: resource")
    .Output("id: int64")
    .SetShapeFn(Shapes(kScalar));

CARLS_KERNEL(CarlsServerTableId, TableOp) {
  const RemoteStore* remote = call.table().remote();
  call.OutputScalars<int64_t>(0, remote ? remote->table_id() : 0);
}

}  // namespace
}  // namespace carls
