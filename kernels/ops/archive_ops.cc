// Ops that write and read the files of an archive's versions.

#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "kernels/base/status.h"
#include "kernels/client/joint_save.h"
#include "kernels/format/file_header.h"
#include "kernels/format/table_reader.h"
#include "kernels/io/chain.h"
#include "kernels/io/files.h"
#include "kernels/io/guarded.h"
#include "kernels/io/interrupts.h"
#include "kernels/ops/table_op.h"
#include "kernels/ops/tensors.h"
#include "kernels/service/forks.h"

namespace carls {
namespace {

std::vector<Client*> ClientsOf(const TableResources& resources) {
  std::vector<Client*> tables;
  for (const auto& resource : resources) {
    if (resource->table.remote()) Raise(ClaimGrpc());
    tables.push_back(&resource->table.client());
  }
  if (absl::flat_hash_set<Client*>(tables.begin(), tables.end()).size() <
      tables.size())
    Refuse("The tables of a version must be distinct.");
  return tables;
}

// The other inputs and the outputs have an entry for each table. See
// calls::Succession and SaveJointly.
REGISTER_OP("CarlsSaveVersion")
    .Input("tables: count * resource")
    .Input("paths: string")
    .Input("marks: int64")
    .Input("since: int64")
    .Input("spent: int64")
    .Output("sizes: int64")
    .Output("whole: bool")
    .Attr("count: int >= 1")
    .Attr("optimizer_state: bool")
    .SetShapeFn(Shapes(kVector));

CARLS_KERNEL(CarlsSaveVersion, PlainOp) {
  const int count = Attr<int>(def(), "count");
  const bool optimizer_state = Attr<bool>(def(), "optimizer_state");
  const TableResources resources = FindTables(call.context(), count);
  const auto paths = call.Values<tf::tstring>(count, "paths", count);
  const auto marks = call.Values<int64_t>(count + 1, "marks", count),
             since = call.Values<int64_t>(count + 2, "since", count),
             spent = call.Values<int64_t>(count + 3, "spent", count);
  const auto sizes = call.Output<int64_t>(0, {count});
  const auto whole = call.Output<bool>(1, {count});
  const auto write = [&](size_t i, SaveOne save) {
    Raise(WriteAtomically(paths[i], [&](ByteSink sink) {
      return save({marks[i], since[i], spent[i], optimizer_state}, sink);
    }));
    const auto file = ValueOf(OpenFile(paths[i]));
    sizes[i] = file->size();
    whole[i] = !ValueOf(ReadHeader(*file)).base;
  };
  Interruptible work(IsInGraph(call.context()));
  Raise(SaveJointly(
      ClientsOf(resources),
      [&](size_t i, SaveOne save) { return StatusOf([&] { write(i, save); }); },
      call.threads().With(&work.cancellation())));
}

// Fails unless the file has this mark, and with `verify` all its checksums
// hold.
REGISTER_OP("CarlsCheckFile")
    .Input("path: string")
    .Input("mark: int64")
    .Attr("verify: bool")
    .SetIsStateful()
    .SetShapeFn(Shapes());

CARLS_KERNEL(CarlsCheckFile, PlainOp) {
  const auto file = ValueOf(OpenFile(call.ReadString(0, "path")));
  Interruptible work(IsInGraph(call.context()));
  Raise(CheckMark(*file, call.ReadScalar<int64_t>(1, "mark"),
                  Attr<bool>(def(), "verify"),
                  call.threads().With(&work.cancellation())));
}

// The files are the links of calls::Restore.
REGISTER_OP("CarlsRestoreVersion")
    .Input("table: resource")
    .Input("paths: string")
    .Attr("optimizer_state: bool")
    .SetShapeFn(Shapes());

CARLS_KERNEL(CarlsRestoreVersion, TableOp) {
  const auto paths = call.Values<tf::tstring>(1);
  const Chain chain = ValueOf(OpenChain({paths.begin(), paths.end()}));
  Raise(call.client().Restore(
      {*chain.source, Attr<bool>(def(), "optimizer_state"), chain.links},
      call.threads()));
}

// The same for local tables of one process, which all change at one instant or
// not at all. Each has a vector of paths.
REGISTER_OP("CarlsRestoreJointly")
    .Input("tables: count * resource")
    .Input("paths: count * string")
    .Attr("count: int >= 1")
    .Attr("optimizer_state: bool")
    .SetShapeFn(Shapes());

CARLS_KERNEL(CarlsRestoreJointly, PlainOp) {
  const int count = call.input_count() / 2;
  const TableResources resources = FindTables(call.context(), count);
  const auto read = [&](size_t i, RestoreOne restore) {
    if (resources[i]->table.remote()) Refuse("The tables must be local.");
    const auto paths = call.Values<tf::tstring>(count + i);
    const Chain chain = ValueOf(OpenChain({paths.begin(), paths.end()}));
    Raise(restore(
        {*chain.source, Attr<bool>(def(), "optimizer_state"), chain.links}));
  };
  Raise(RestoreJointly(
      ClientsOf(resources),
      [&](size_t i, RestoreOne restore) {
        return StatusOf([&] { read(i, restore); });
      },
      call.threads()));
}

// Fails if the table would refuse a key or a value of one of these files.
REGISTER_OP("CarlsCheckRows")
    .Input("table: resource")
    .Input("paths: string")
    .SetShapeFn(Shapes());

CARLS_KERNEL(CarlsCheckRows, LongTableOp) {
  TableOptions options = call.options();
  options.shard = {};
  for (const tf::tstring& path : call.Values<tf::tstring>(1))
    Raise(ReadTable(*ValueOf(OpenFile(path)), options, false, call.threads())
              .status());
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
