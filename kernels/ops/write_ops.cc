// Ops that change a table without a gradient. store/calls.h says what each
// does.

#include "kernels/ops/table_op.h"

namespace carls {
namespace {

CARLS_KEYS_OP("CarlsAdd").SetShapeFn(Shapes());

CARLS_KERNEL(CarlsAdd, TableOp) {
  call.Run(calls::Add{call.ReadKeys(1).span()});
}

CARLS_KEYS_OP("CarlsRemove").SetShapeFn(Shapes());

CARLS_KERNEL(CarlsRemove, TableOp) {
  call.table().Remove(call.KeyArrayOf(1), call.threads());
}

// `counts` and `slots` may be empty. See Assignment.
CARLS_KEYS_OP("CarlsAssign")
    .Input("values: float")
    .Input("counts: int64")
    .Input("slots: float")
    .Input("first_slot: int64")
    .SetShapeFn(Shapes());

CARLS_KERNEL(CarlsAssign, TableOp) {
  call.table().Assign(call.AssignmentOf(1), call.threads());
}

// `tags` and `splits` are one list for all of `keys`, or one for each. They are
// not read to "clear". `skipped` is that of calls::Tag, if `reports` is 1.
CARLS_KEYS_OP("CarlsChangeTags")
    .Input("tags: string")
    .Input("splits: int64")
    .Output("skipped: reports * int64")
    .Attr("reports: int >= 0 = 0")
    .Attr("change: {'add', 'remove', 'clear'}")
    .SetShapeFn(Shapes(kScalar));

CARLS_KERNEL(CarlsChangeTags, TableOp) {
  const std::string change = Attr(def(), "change");
  Raise(CheckRange("reports", call.output_count(), 0, change == "add"));
  const KeyArray keys = call.KeyArrayOf(1), tags = call.ListsOf(2);
  if (change == "clear") return call.table().Untag(keys, {}, call.threads());
  if (change == "remove") return call.table().Untag(keys, tags, call.threads());
  const int64_t skipped = call.table().Tag(keys, tags, call.threads());
  if (call.output_count() > 0) call.OutputScalars(0, skipped);
}

CARLS_TABLE_OP("CarlsSetClock").Input("value: int64").SetShapeFn(Shapes());

CARLS_KERNEL(CarlsSetClock, TableOp) {
  call.Run(calls::SetClock{call.ReadScalar<int64_t>(1, "value")});
}

CARLS_TABLE_OP("CarlsPrune")
    .Input("before: int64")
    .Input("min_count: int64")
    .Output("removed: int64")
    .SetShapeFn(Shapes(kScalar));

CARLS_KERNEL(CarlsPrune, TableOp) {
  calls::Prune prune = {call.ReadScalar<int64_t>(1, "before"),
                        call.ReadScalar<int64_t>(2, "min_count")};
  call.Run(prune);
  call.OutputScalars(0, prune.removed);
}

CARLS_TABLE_OP("CarlsScaleCounts").Input("factor: double").SetShapeFn(Shapes());

CARLS_KERNEL(CarlsScaleCounts, TableOp) {
  call.Run(calls::ScaleCounts{call.ReadScalar<double>(1, "factor")});
}

}  // namespace
}  // namespace carls
