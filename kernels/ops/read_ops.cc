// Ops that read a table's rows, and what it keeps for them.

#include "kernels/client/lookup.h"
#include "kernels/ops/table_op.h"

namespace carls {
namespace {

// `anchor` is a scalar variable, which makes a tape record the op. `table_id`
// is for the gradient function in Python. `probe` is a zero, which only stored
// graphs use.
CARLS_TABLE_OP("CarlsLookup")
    .Input("anchor: float")
    .Input("keys: key_type")
    .Output("values: float")
    .Output("memo: uint8")
    .Output("probe: float")
    .Attr("key_type: {string, int64}")
    .Attr("dim: int")
    .Attr("unknown: {'initial_value', 'mean', 'by_ticket'}")
    .Attr("count: bool")
    .Attr("table_id: string")
    .Attr("sharded: bool = false")
    .CARLS_TICKET_INPUT.SetShapeFn(Shapes(RowsIn(AsInput(2)), kVector,
                                          kScalar));

struct LookupOp : TableOp {
  using TableOp::TableOp;
  const std::string unknown = Attr(def(), "unknown");
  const bool count = Attr<bool>(def(), "count");

  void Run(const Call& call) const override {
    const ViewedKeys keys = call.table().Lookup(
        call.KeyArrayOf(2), call.ReadUnknown(unknown), call, call.threads());
    call.OutputScalars(2, 0.0f);
    Raise(call.IsNeeded(1) ? WriteLookupMemo(call.client(), keys.span(), count,
                                             call.MemoOutput(1))
                           : call.MemoOutput(1)(0).status());
  }
};
CARLS_REGISTER_KERNEL(CarlsLookup, LookupOp);

// In every gradient op, `order` is not read: it is the handle that later reads
// use, which makes them wait. `anchor_gradient` is a zero that keeps the op
// from being pruned.
CARLS_TABLE_OP("CarlsLookupGradient")
    .Input("order: resource")
    .Input("memo: uint8")
    .Input("upstream: float")
    .Input("loss_scale: float")
    .Output("anchor_gradient: float")
    .Attr("sharded: bool = false")
    .CARLS_GRADIENT_INPUTS.SetShapeFn(Shapes(kScalar));

CARLS_KERNEL(CarlsLookupGradient, TableOp) {
  Gradient gradient = ValueOf(LookupGradient(call.options(), call.ReadMemo(2),
                                             call.Values(3), call.threads()));
  call.OutputScalars(0, call.Queue(std::move(gradient)));
}

// A key without a row reads as NaN, and padding as zeros.
CARLS_KEYS_OP("CarlsStoredRows")
    .Output("values: float")
    .Attr("dim: int")
    .SetShapeFn(Shapes(RowsIn(AsInput(1))));

CARLS_KERNEL(CarlsStoredRows, TableOp) {
  call.table().Lookup(call.KeyArrayOf(1), Unknown::kNaN, call, call.threads());
}

CARLS_KEYS_OP("CarlsCounts")
    .Output("counts: int64")
    .Output("stored: bool")
    .SetShapeFn(Shapes(AsInput(1)));

CARLS_KERNEL(CarlsCounts, TableOp) {
  call.table().Counts(call.KeyArrayOf(1), call, call.threads());
}

// All of each key's slots, one after the other.
CARLS_KEYS_OP("CarlsSlots")
    .Output("slots: float")
    .SetShapeFn(Shapes(Joined(AsInput(1), kVector)));

CARLS_KERNEL(CarlsSlots, TableOp) {
  const auto keys = call.ReadKeys(1);
  const TableOptions& options = call.options();
  const Shape shape =
      WithAxis(call.shape(1), options.optimizer.StateFloats(options.dim));
  call.Run(calls::Slots{keys.span(), call.Output<float>(0, shape)});
}

CARLS_KEYS_OP("CarlsLastSeen")
    .Output("times: int64")
    .SetShapeFn(Shapes(AsInput(1)));

CARLS_KERNEL(CarlsLastSeen, TableOp) {
  call.Run(calls::LastSeen{call.ReadKeys(1).span(),
                           call.Output<int64_t>(0, call.shape(1))});
}

// A sorted list for each of the flattened `keys`.
CARLS_KEYS_OP("CarlsTags")
    .Output("tags: string")
    .Output("splits: int64")
    .SetShapeFn(Shapes(kVector));

CARLS_KERNEL(CarlsTags, TableOp) {
  call.table().Tags(call.KeyArrayOf(1), call, call.threads());
}

// See Tensors::Sending for `most_bytes`.
CARLS_TABLE_OP("CarlsToTensors")
    .Output("keys: key_type")
    .Output("values: float")
    .Attr("key_type: {string, int64}")
    .Attr("dim: int")
    .Attr("most_bytes: int = -1")
    .SetShapeFn(Shapes(kVector, RowsIn(kVector)));

// The same with more of calls::Export, all from one instant.
CARLS_TABLE_OP("CarlsContents")
    .Input("most: int64")
    .Output("keys: key_type")
    .Output("values: float")
    .Output("counts: int64")
    .Output("tags: string")
    .Output("tag_splits: int64")
    .Output("cosine: bool")
    .Attr("key_type: {string, int64}")
    .Attr("dim: int")
    .Attr("with_tags: bool")
    .Attr("most_bytes: int = -1")
    .SetShapeFn(Shapes(kVector, RowsIn(kVector), kVector, kVector, kVector,
                       kScalar));

CARLS_KERNEL(CarlsToTensors, TableOp) {
  const auto most_bytes = Attr<int64_t>(def(), "most_bytes");
  const bool has_more = type_string() == "CarlsContents";
  const Tensors outputs = call.Sending(most_bytes);
  calls::Export rows;
  rows.most = has_more ? call.ReadScalar<int64_t>(1, "most") : 0;
  rows.with_counts = has_more;
  rows.with_tags = has_more && Attr<bool>(def(), "with_tags");
  call.table().Export(rows, outputs, call.threads());
  if (has_more) {
    outputs.OutputCopy<int64_t>(2, rows.counts);
    outputs.OutputTags(3, rows.tags.keys());
    outputs.OutputCopy<int64_t>(4, rows.tag_starts);
    outputs.OutputScalars(5, rows.cosine);
  }
  // The size of strings is known only now.
  for (int i = 0; most_bytes >= 0 && i < call.output_count(); ++i)
    outputs.CheckSendable(call.context()->mutable_output(i)->TotalBytes());
}
CARLS_REGISTER_KERNEL(CarlsContents, CarlsToTensorsKernel);

}  // namespace
}  // namespace carls
