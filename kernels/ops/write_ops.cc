// Ops that change a table without a gradient. store/calls.h says what each
// does.

#include "kernels/ops/table_op.h"

namespace carls {
namespace {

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
