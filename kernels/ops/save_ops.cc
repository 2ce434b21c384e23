// Ops that save and restore a table. A `source` is a scalar path, or a vector
// of the parts of a snapshot.

#include <algorithm>
#include <deque>

#include "absl/time/clock.h"
#include "kernels/config/saved_options.h"
#include "kernels/format/saved_tables.h"
#include "kernels/format/table_reader.h"
#include "kernels/io/files.h"
#include "kernels/io/interrupts.h"
#include "kernels/io/sharded_files.h"
#include "kernels/ops/table_op.h"

namespace carls {
namespace {

std::unique_ptr<ByteSource> OpenSource(const Tensors& call, int index) {
  if (call.input(index).dims() == 0)
    return ValueOf(OpenSave(call.ReadString(index, "source")));
  const std::string& name = call.options().name;
  const auto parts = call.Values<tf::tstring>(index);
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
        Raise(CheckMemory(8 * kPartBytes, "Going on with a snapshot"));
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
  std::deque<tf::tstring> parts;
  int64_t total = 0;
  const auto append = [&](absl::string_view bytes) {
    return StatusOf([&] {
      call.CheckSendable(total += bytes.size());
      AppendToParts(bytes, parts);
    });
  };
  Raise(client.Save(append, call.threads()));
  const auto output =
      call.Output<tf::tstring>(0, {static_cast<int64_t>(parts.size())});
  // A copy of the last part drops the room that it has left.
  output.back() = parts.back();
  std::move(parts.begin(), parts.end() - 1, output.begin());
}

CARLS_TABLE_OP("CarlsSave").Input("path: string").SetShapeFn(Shapes());

CARLS_KERNEL(CarlsSave, LongTableOp) {
  call.table().Save(call.ReadString(1, "path"), call.threads());
}

// See Tensors::Sending for `most_bytes`.
CARLS_TABLE_OP("CarlsSnapshot")
    .Output("parts: string")
    .Attr("most_bytes: int = -1")
    .SetShapeFn(Shapes(kVector));

CARLS_KERNEL(CarlsSnapshot, LongTableOp) {
  const auto most_bytes = Attr<int64_t>(def(), "most_bytes");
  const Tensors outputs = call.Sending(most_bytes);
  if (most_bytes >= 0) {  // Most refusals need no copy first.
    const int64_t dim = call.options().dim;
    outputs.CheckSendable(4 * call.table().Describe(call.threads()).rows *
                          (dim + call.options().optimizer.StateFloats(dim)));
  }
  OutputSnapshot(outputs, call.client());
}

// With `check_only` it changes nothing, so that all shards restore or none.
CARLS_TABLE_OP("CarlsRestore")
    .Input("source: string")
    .Attr("optimizer_state: bool")
    .Attr("check_only: bool = false")
    .SetShapeFn(Shapes());

struct RestoreOp : TableOp {
  using TableOp::TableOp;
  const bool with_state = Attr<bool>(def(), "optimizer_state");
  const bool check_only = Attr<bool>(def(), "check_only");

  // Once one shard has restored, all must.
  bool IsLong(const TableOptions& options) const override {
    return check_only || options.shard.count == 1;
  }

  void Run(const Call& call) const override {
    const auto source = OpenSource(call, 1);
    Raise(check_only
              ? call.client().CheckRestore(*source, with_state, call.threads())
              : call.client().Restore(*source, with_state, call.threads()));
  }
};
CARLS_REGISTER_KERNEL(CarlsRestore, RestoreOp);

// A snapshot of this shard's keys in `source`, so that it need never hold all
// of another sharding's.
CARLS_TABLE_OP("CarlsSelect")
    .Input("source: string")
    .Output("parts: string")
    .SetShapeFn(Shapes(kVector));

CARLS_KERNEL(CarlsSelect, TableOp) {
  const auto source = OpenSource(call, 1);
  // It evicts nothing, and has an order of use only if the source has.
  TableOptions options = call.options();
  options.max_size = ValueOf(SavedTables::Open(*source)).has_order()
                         ? std::optional(kMaxRows)
                         : std::nullopt;
  const Table selection(options, Table::Role::kManualTrainer);
  Raise(selection.client().Restore(*source, true, call.threads()));
  OutputSnapshot(call, selection.client());
}

// See PlanShards. It takes a shard so as to run where they can see the files.
CARLS_TABLE_OP("CarlsPlanShards")
    .Input("path: string")
    .Output("shard_paths: string")
    .SetShapeFn(Shapes(kVector));

CARLS_KERNEL(CarlsPlanShards, TableOp) {
  const std::vector<std::string> paths = ValueOf(
      PlanShards(call.ReadString(1, "path"), call.options().shard.count));
  call.OutputCopy<tf::tstring>(
      0, std::vector<tf::tstring>(paths.begin(), paths.end()));
}

// See CommitShards.
CARLS_TABLE_OP("CarlsCommitShards")
    .Input("path: string")
    .Input("shard_paths: string")
    .SetShapeFn(Shapes());

CARLS_KERNEL(CarlsCommitShards, TableOp) {
  const auto paths = call.Values<tf::tstring>(2);
  Raise(CheckRange("The number of shards", paths.size(), 1, kMaxShards));
  Raise(CommitShards(call.ReadString(1, "path"),
                     std::vector<std::string>(paths.begin(), paths.end())));
}

// What goes before the snapshots of shards, which have these sizes.
REGISTER_OP("CarlsShardIndex")
    .Input("sizes: int64")
    .Output("index: string")
    .SetShapeFn(Shapes(kScalar));

CARLS_KERNEL(CarlsShardIndex, PlainOp) {
  ShardIndex index;
  for (uint64_t size : call.Values<int64_t>(0))
    index.entries.push_back({size, ""});
  tf::tstring& all = call.Output<tf::tstring>(0, {})[0];
  Raise(WriteIndex(index, [&](absl::string_view bytes) {
    all.append(bytes.data(), bytes.size());
    return absl::OkStatus();
  }));
}

REGISTER_OP("CarlsInspect")
    .Input("source: string")
    .Output("name: string")
    .Output("config: string")
    .Output("rows: int64")
    .Output("bytes: int64")
    .Output("step: int64")
    .Output("seed: int64")
    .Output("auto_apply: bool")
    .Attr("verify: bool")
    .SetIsStateful()
    .SetShapeFn(Shapes(kScalar));

CARLS_KERNEL(CarlsInspect, PlainOp) {
  const auto source = OpenSource(call, 0);
  Interruptible work(IsInGraph(call.context()));
  const FileHeader header =
      ValueOf(InspectTable(*source, Attr<bool>(def(), "verify"),
                           call.threads().With(&work.cancellation())));
  Raise(SavedOptions(*source, header).status());
  call.OutputScalars<tf::tstring, tf::tstring>(0, header.name, header.config);
  call.OutputScalars<int64_t, int64_t, int64_t, int64_t>(
      2, header.rows, source->size(), header.progress.step,
      header.progress.seed);
  call.OutputScalars(6, header.client.auto_apply);
}

// The Unix time in microseconds, and a random number: for a name that must be
// new. TensorFlow's own ops would repeat under a seed, or refuse under
// enable_op_determinism.
REGISTER_OP("CarlsFreshNumbers")
    .Output("microseconds: int64")
    .Output("random: int64")
    .SetIsStateful()
    .SetShapeFn(Shapes(kScalar));

CARLS_KERNEL(CarlsFreshNumbers, PlainOp) {
  call.OutputScalars(0, absl::ToUnixMicros(absl::Now()), NewId());
}

// As WriteFile, but a reader or a crash sees the old contents or the new.
REGISTER_OP("CarlsWriteFile")
    .Input("path: string")
    .Input("parts: string")
    .SetIsStateful()
    .SetShapeFn(Shapes());

CARLS_KERNEL(CarlsWriteFile, PlainOp) {
  const tf::tstring& path = call.Values<tf::tstring>(0, "path", 1)[0];
  Raise(WriteAtomically(path, [&](ByteSink sink) {
    for (const tf::tstring& part : call.Values<tf::tstring>(1))
      CARLS_RETURN_IF_ERROR(sink(part));
    return absl::OkStatus();
  }));
}

}  // namespace
}  // namespace carls
