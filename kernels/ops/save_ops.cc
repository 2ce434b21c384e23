// Ops that save and restore a table. A `source` is a scalar path, or a vector
// of the parts of a snapshot. Only eager calls use the ops for an archive's
// versions, so no stored graph holds one.

#include <algorithm>
#include <deque>

#include "absl/time/clock.h"
#include "kernels/config/config.h"
#include "kernels/format/saved_tables.h"
#include "kernels/format/table_reader.h"
#include "kernels/io/files.h"
#include "kernels/io/interrupts.h"
#include "kernels/io/version_files.h"
#include "kernels/ops/table_op.h"
#include "kernels/rows/budget.h"

namespace carls {
namespace {

std::unique_ptr<ByteSource> OpenSource(const Tensors& call) {
  if (call.tensor("source").dims() == 0)
    return OpenSave(call.ReadString("source"));
  const std::string& name = call.options().name;
  const auto parts = call.Values<tf::tstring>("source");
  return OpenParts({parts.begin(), parts.end()},
                   name.empty()
                       ? "The snapshot"
                       : absl::StrCat("What was saved for \"", name, "\""));
}

void AppendToParts(absl::string_view bytes, std::deque<tf::tstring>& parts) {
  constexpr size_t kPartBytes = 32 << 20;
  while (!bytes.empty()) {
    if (parts.empty() || parts.back().size() == kPartBytes) {
      // The size is not known ahead, so stop while there is a margin.
      if (!parts.empty())
        CheckMemory(8 * kPartBytes, "Going on with a snapshot");
      // A tstring does not notice a failed allocation until it writes to it.
      ::operator delete(::operator new(kPartBytes));
      parts.emplace_back().reserve(kPartBytes);
    }
    const size_t count =
        std::min(bytes.size(), kPartBytes - parts.back().size());
    parts.back().append(bytes.data(), count);
    bytes.remove_prefix(count);
  }
}

void OutputSnapshot(const Tensors& call, Client& client) {
  if (const TableOptions& options = client.options(); options.disk) {
    calls::Describe table;
    client.Run(table, call.threads());
    options.disk->CheckFits(
        "A snapshot, checkpoint or pickle, unlike Table.save,",
        1.0 * table.stats.rows * options.RowBytes());
  }
  std::deque<tf::tstring> parts;
  int64_t total = 0;
  const auto append = [&](absl::string_view bytes) {
    call.CheckSendable(total += bytes.size());
    AppendToParts(bytes, parts);
  };
  client.Save(append, call.threads());
  const auto output =
      call.Output<tf::tstring>(0, {static_cast<int64_t>(parts.size())});
  // A copy of the last part drops the room that it has left.
  output.back() = parts.back();
  std::move(parts.begin(), parts.end() - 1, output.begin());
}

CARLS_OP(CarlsSave, LongTableOp, Inputs(kTable, "path: string")) {
  call.table().Save(call.ReadString("path"), call.threads());
}

CARLS_OP(CarlsSnapshot, LongTableOp, Inputs(kTable), Outputs("parts: string"),
         Attrs(kMostBytes), Shapes(kVector)) {
  const Tensors outputs = call.Sending();
  if (outputs.is_sending()) {  // Most refusals need no copy first.
    const int64_t dim = call.options().dim;
    outputs.CheckSendable(4 * call.table().Describe(call.threads()).rows *
                          (dim + call.options().optimizer.StateFloats(dim)));
  }
  OutputSnapshot(outputs, call.client());
}

struct RestoreOp : TableOp {
  using TableOp::TableOp;
  // Once one shard has restored, all must.
  bool IsLong(const TableOptions& options) const override {
    return Attr<bool>(def(), "check_only") || options.shard.count == 1;
  }
};

// With `check_only` it changes nothing, so that all shards restore or none.
CARLS_OP(CarlsRestore, RestoreOp, Inputs(kTable, "source: string"),
         Attrs("optimizer_state: bool", "check_only: bool = false")) {
  const auto source = OpenSource(call);
  const bool with_state = call.Attr<bool>("optimizer_state");
  call.Attr<bool>("check_only")
      ? call.client().CheckRestore(*source, with_state, call.threads())
      : call.client().Restore(*source, with_state, call.threads());
}

// A snapshot of this shard's keys in `source`, so that it need never hold all
// of another sharding's.
CARLS_OP(CarlsSelect, TableOp, Inputs(kTable, "source: string"),
         Outputs("parts: string"), Shapes(kVector)) {
  const auto source = OpenSource(call);
  // It evicts nothing, and has an order of use only if the source has.
  TableOptions options = call.options();
  options.max_size = SavedTables::Open(*source).has_order
                         ? std::optional(kMaxRows)
                         : std::nullopt;
  const Table selection(options, Table::Role::kManualTrainer);
  selection.client().Restore(*source, true, call.threads());
  OutputSnapshot(call, selection.client());
}

// See PlanShards. It takes a shard so as to run where they can see the files.
CARLS_OP(CarlsPlanShards, TableOp, Inputs(kTable, "path: string"),
         Outputs("shard_paths: string"), Shapes(kVector)) {
  const std::vector<std::string> paths =
      PlanShards(call.ReadString("path"), call.options().shard.count);
  call.OutputCopy<tf::tstring>(
      0, std::vector<tf::tstring>(paths.begin(), paths.end()));
}

// See CommitShards.
CARLS_OP(CarlsCommitShards, TableOp,
         Inputs(kTable, "path: string", "shard_paths: string")) {
  const std::vector<std::string> paths = call.Strings("shard_paths");
  CheckRange("The number of shards", paths.size(), 1, kMaxShards);
  CommitShards(call.ReadString("path"), paths);
}

// What goes before the snapshots of shards, which have these sizes.
CARLS_OP(CarlsShardIndex, PlainOp, Inputs("sizes: int64"),
         Outputs("index: string"), Shapes(kScalar)) {
  ShardIndex index;
  for (uint64_t size : call.Values<int64_t>("sizes"))
    index.entries.push_back({size, ""});
  tf::tstring& all = call.Output<tf::tstring>(0, {})[0];
  WriteIndex(index, [&](absl::string_view bytes) {
    all.append(bytes.data(), bytes.size());
  });
}

CARLS_OP(CarlsInspect, PlainOp, Inputs("source: string"),
         Outputs("name: string", "config: string", "rows: int64",
                 "bytes: int64", "step: int64", "seed: int64",
                 "auto_apply: bool"),
         Attrs("verify: bool"), Shapes(kScalar), Stateful) {
  const auto source = OpenSource(call);
  Interruptible work(IsInGraph(call.context()));
  const FileHeader header =
      InspectTable(*source, call.Attr<bool>("verify"),
                   call.threads().With(&work.cancellation()));
  SavedOptions(*source, header);
  call.OutputScalars<tf::tstring, tf::tstring>(0, header.name, header.config);
  call.OutputScalars<int64_t, int64_t, int64_t, int64_t>(
      2, header.rows, source->size(), header.progress.step,
      header.progress.seed);
  call.OutputScalars(6, header.client.auto_apply);
}

// The Unix time in microseconds, and a random number: for a name that must be
// new. TensorFlow's own ops would repeat under a seed, or refuse under
// enable_op_determinism.
CARLS_OP(CarlsFreshNumbers, PlainOp,
         Outputs("microseconds: int64", "random: int64"), Shapes(kScalar),
         Stateful) {
  call.OutputScalars(0, absl::ToUnixMicros(absl::Now()), NewId());
}

// As WriteFile, but a reader or a crash sees the old contents or the new.
CARLS_OP(CarlsWriteFile, PlainOp, Inputs("path: string", "parts: string"),
         Stateful) {
  const tf::tstring& path = call.Values<tf::tstring>("path", 1)[0];
  WriteAtomically(path, [&](ByteSink sink) {
    for (const tf::tstring& part : call.Values<tf::tstring>("parts"))
      sink(part);
  });
}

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
