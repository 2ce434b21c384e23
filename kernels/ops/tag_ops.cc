// Ops on the tags of a table's rows.

#include <optional>

#include "kernels/base/limits.h"
#include "kernels/base/status.h"
#include "kernels/model/keys.h"
#include "kernels/ops/table_op.h"
#include "kernels/ops/tensors.h"
#include "kernels/store/calls.h"

namespace carls {
namespace {

// `tags` and `splits` are one list for all of `keys`, or one for each. They are
// not read to "clear". `skipped` is that of calls::Tag, if `reports` is 1.
REGISTER_OP("CarlsChangeTags")
    .Input("table: resource")
    .Input("keys: key_type")
    .Input("tags: string")
    .Input("splits: int64")
    .Output("skipped: reports * int64")
    .Attr("reports: int >= 0 = 0")
    .Attr("key_type: {string, int64}")
    .Attr("change: {'add', 'remove', 'clear'}")
    .SetShapeFn(ScalarOutputs);

class ChangeTagsOp : public TableOp {
 public:
  explicit ChangeTagsOp(tf::OpKernelConstruction* context) : TableOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("change", &change_));
    OP_REQUIRES_OK(context, CheckRange("reports", context->num_outputs(), 0,
                                       change_ == "add"));
  }

 private:
  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto keys, call.ReadKeys(1, "keys"));
    if (change_ == "clear") return call.Run(calls::Untag{keys, std::nullopt});
    CARLS_ASSIGN_OR_RETURN(
        const KeyListViews tags,
        call.ReadBroadcastLists(2, "tags", call.input(1).shape(), true));
    if (change_ == "remove") return call.Run(calls::Untag{keys, tags.lists()});
    calls::Tag tag = {keys, tags.lists()};
    CARLS_RETURN_IF_ERROR(call.Run(tag));
    return call.output_count() == 0 ? absl::OkStatus()
                                    : call.OutputScalar(0, tag.skipped);
  }

  std::string change_;
};
CARLS_REGISTER_KERNEL("CarlsChangeTags", ChangeTagsOp);

// A sorted list for each of the flattened `keys`.
REGISTER_OP("CarlsTags")
    .Input("table: resource")
    .Input("keys: key_type")
    .Output("tags: string")
    .Output("splits: int64")
    .Attr("key_type: {string, int64}")
    .SetShapeFn(VectorOutputs);

class TagsOp : public TableOp {
  using TableOp::TableOp;

  absl::Status Run(const Call& call) const override {
    CARLS_ASSIGN_OR_RETURN(const auto keys, call.ReadKeys(1, "keys"));
    calls::ListTags listed = {keys};
    CARLS_RETURN_IF_ERROR(call.Run(listed));
    const Keys tags = listed.tags.keys();
    CARLS_ASSIGN_OR_RETURN(
        const auto output,
        call.Output<tf::tstring>(0, {}, {static_cast<int64_t>(tags.size())}));
    std::copy(tags.begin(), tags.end(), output.begin());
    return call.OutputCopy<int64_t>(1, listed.starts);
  }
};
CARLS_REGISTER_KERNEL("CarlsTags", TagsOp);

}  // namespace
}  // namespace carls
