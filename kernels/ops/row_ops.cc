// Ops that read and write a table's rows. store/calls.h says what each does.

#include "kernels/client/forward.h"
#include "kernels/ops/table_op.h"

namespace carls {
namespace {

// `anchor` is a scalar variable, which makes a tape record the op. `table_id`
// is for the gradient function in Python. `probe` is a zero, which only stored
// graphs use. With a loss's `temperature`, the rows end in their biases.
CARLS_OP(CarlsLookup, TableOp,
         Inputs(kTable, "anchor: float", kKeys, "temperature: biased * float",
                kTicket),
         Outputs("values: float", "memo: uint8", "probe: float"),
         Attrs(kKeyType, "dim: int",
               "unknown: {'initial_value', 'mean', 'by_ticket'}", "count: bool",
               "table_id: string", "sharded: bool = false", kTicketCount,
               "biased: int >= 0 = 0"),
         Shapes(RowsIn(AsInput("keys")), kVector, kScalar)) {
  const bool biased = call.list("temperature").size() > 0;
  const float temperature = biased ? call.ReadScalar("temperature") : 0;
  if (biased) CheckPositive("temperature", temperature);
  const ViewedKeys keys =
      call.table().Lookup(call.KeyArrayOf("keys"), call.ReadUnknown(), biased,
                          call, call.threads());
  call.OutputScalars(2, 0.0f);
  if (!call.IsNeeded(1)) {
    call.MemoOutput(1)(0);
    return;
  }
  WriteLookupMemo(call.client(), keys.span(), call.Attr<bool>("count"),
                  temperature, call.MemoOutput(1));
}

// In every gradient op, `order` is not read: it is the handle that later reads
// use, which makes them wait. `anchor_gradient` is a zero that keeps the op
// from being pruned.
CARLS_OP(CarlsLookupGradient, TableOp,
         Inputs(kTable, "order: resource", "memo: uint8", "upstream: float",
                "loss_scale: float", kGradientInputs),
         Outputs("anchor_gradient: float"),
         Attrs("sharded: bool = false", kGradientAttrs), Shapes(kScalar)) {
  Gradient gradient = LookupGradient(call.options(), call.Bytes("memo"),
                                     call.Values("upstream"), call.threads());
  call.OutputScalars(0, call.Queue(std::move(gradient)));
}

// A key without a row reads as NaN, and padding as zeros.
CARLS_OP(CarlsStoredRows, TableOp, Inputs(kTable, kKeys),
         Outputs("values: float"), Attrs(kKeyType, "dim: int"),
         Shapes(RowsIn(AsInput("keys")))) {
  call.table().Lookup(call.KeyArrayOf("keys"), Unknown::kNaN, false, call,
                      call.threads());
}

CARLS_OP(CarlsCounts, TableOp, Inputs(kTable, kKeys),
         Outputs("counts: int64", "stored: bool"), Attrs(kKeyType),
         Shapes(AsInput("keys"))) {
  call.table().Counts(call.KeyArrayOf("keys"), call, call.threads());
}

// All of each key's slots, one after the other.
CARLS_OP(CarlsSlots, TableOp, Inputs(kTable, kKeys), Outputs("slots: float"),
         Attrs(kKeyType), Shapes(Joined(AsInput("keys"), kVector))) {
  const auto keys = call.ReadKeys();
  const TableOptions& options = call.options();
  const Shape shape =
      WithAxis(call.shape("keys"), options.optimizer.StateFloats(options.dim));
  call.Run(calls::Slots{keys.span(), call.Output<float>(0, shape)});
}

CARLS_OP(CarlsLastSeen, TableOp, Inputs(kTable, kKeys), Outputs("times: int64"),
         Attrs(kKeyType), Shapes(AsInput("keys"))) {
  call.Run(calls::LastSeen{call.ReadKeys().span(),
                           call.Output<int64_t>(0, call.shape("keys"))});
}

// A sorted list for each of the flattened `keys`.
CARLS_OP(CarlsTags, TableOp, Inputs(kTable, kKeys),
         Outputs("tags: string", "splits: int64"), Attrs(kKeyType),
         Shapes(kVector)) {
  call.table().Tags(call.KeyArrayOf("keys"), call, call.threads());
}

// The size of strings is known only once they are written.
void CheckAllSendable(const Tensors& outputs) {
  for (int i = 0; outputs.is_sending() && i < outputs.output_count(); ++i)
    outputs.CheckSendable(outputs.context()->mutable_output(i)->TotalBytes());
}

CARLS_OP(CarlsToTensors, TableOp, Inputs(kTable),
         Outputs(kKeys, "values: float"),
         Attrs(kKeyType, "dim: int", kMostBytes),
         Shapes(kVector, RowsIn(kVector))) {
  const Tensors outputs = call.Sending();
  calls::Export rows;
  call.table().Export(rows, outputs, call.threads());
  CheckAllSendable(outputs);
}

// The same with more of calls::Export, all from one instant.
CARLS_OP(CarlsContents, TableOp, Inputs(kTable, "most: int64"),
         Outputs(kKeys, "values: float", "counts: int64", "tags: string",
                 "tag_splits: int64", "cosine: bool", "temperature: float"),
         Attrs(kKeyType, "dim: int", "with_tags: bool", kMostBytes),
         Shapes(kVector, RowsIn(kVector), kVector, kVector, kVector, kScalar)) {
  const Tensors outputs = call.Sending();
  calls::Export rows;
  rows.most = call.ReadScalar<int64_t>("most");
  rows.with_counts = true;
  rows.with_tags = call.Attr<bool>("with_tags");
  call.table().Export(rows, outputs, call.threads());
  outputs.OutputCopy<int64_t>(2, rows.counts);
  outputs.OutputTags(3, rows.tags.keys());
  outputs.OutputCopy<int64_t>(4, rows.tag_starts);
  outputs.OutputScalars(5, rows.cosine, rows.temperature);
  CheckAllSendable(outputs);
}

CARLS_OP(CarlsAdd, TableOp, Inputs(kTable, kKeys), Attrs(kKeyType)) {
  call.Run(calls::Add{call.ReadKeys().span()});
}

CARLS_OP(CarlsRemove, TableOp, Inputs(kTable, kKeys), Attrs(kKeyType)) {
  call.table().Remove(call.KeyArrayOf("keys"), call.threads());
}

CARLS_OP(CarlsAssign, TableOp, Inputs(kTable, kAssignment),
         Attrs(kKeyType, "biased: bool = false")) {
  call.table().Assign(call.ReadAssignment(), call.threads());
}

// `tags` and `splits` are one list for all of `keys`, or one for each. They are
// not read to "clear". `skipped` is that of calls::Tag, if `reports` is 1.
CARLS_OP(CarlsChangeTags, TableOp,
         Inputs(kTable, kKeys, "tags: string", "splits: int64"),
         Outputs("skipped: reports * int64"),
         Attrs(kKeyType, "reports: int >= 0 = 0",
               "change: {'add', 'remove', 'clear'}"),
         Shapes(kScalar)) {
  const std::string change = call.Attr("change");
  CheckRange("reports", call.output_count(), 0, change == "add");
  const KeyArray keys = call.KeyArrayOf("keys"),
                 tags = call.ListsOf("tags", "splits");
  if (change == "clear") return call.table().Untag(keys, {}, call.threads());
  if (change == "remove") return call.table().Untag(keys, tags, call.threads());
  const int64_t skipped = call.table().Tag(keys, tags, call.threads());
  if (call.output_count() > 0) call.OutputScalars(0, skipped);
}

CARLS_OP(CarlsSetClock, TableOp, Inputs(kTable, "value: int64")) {
  call.Run(calls::SetClock{call.ReadScalar<int64_t>("value")});
}

CARLS_OP(CarlsPrune, TableOp,
         Inputs(kTable, "before: int64", "min_count: int64"),
         Outputs("removed: int64"), Shapes(kScalar)) {
  calls::Prune prune = {call.ReadScalar<int64_t>("before"),
                        call.ReadScalar<int64_t>("min_count")};
  call.Run(prune);
  call.OutputScalars(0, prune.removed);
}

CARLS_OP(CarlsScaleCounts, TableOp, Inputs(kTable, "factor: double")) {
  call.Run(calls::ScaleCounts{call.ReadScalar<double>("factor")});
}

}  // namespace
}  // namespace carls
