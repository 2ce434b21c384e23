#pragma once

#include <list>
#include <utility>

#include "absl/strings/match.h"
#include "kernels/base/status.h"
#include "kernels/model/search_request.h"
#include "kernels/ops/tensors.h"

namespace carls {

// Reads an op's filters into a request, and owns what that then refers to.
class FilterInputs {
 public:
  // `leading` is the shape of the queries, less their last axis.
  FilterInputs(const Tensors& call, const tf::TensorShape& leading,
               SearchRequest& request)
      : call_(call), leading_(leading), request_(request) {
    no_lists_.starts.resize(leading.num_elements() + 1);
    request.exclude = no_lists_.lists();
  }

  // Lists have their row splits in the next input.
  absl::Status Read(absl::string_view name, int index) {
    if (name == "exclude") return ReadExclude(index);
    if (name == "among") {
      CARLS_ASSIGN_OR_RETURN(request_.among, Keep(call_.ReadBroadcastLists(
                                                 index, name, leading_)));
      return absl::OkStatus();
    }
    if (absl::StartsWith(name, "with")) return ReadTags(name, index);
    const tf::TensorShape& shape = call_.input(index).shape();
    if (name == "own")
      CARLS_RETURN_IF_ERROR(
          call_.CheckSize(index, name, leading_.num_elements()));
    if (name != "own" && shape.dims() != 1)
      return Invalid(name, " has shape ", shape.DebugString(),
                     ", but must be one list of keys.");
    CARLS_ASSIGN_OR_RETURN(Buffer<Key> keys, call_.ReadKeys(index, name));
    const Keys kept = keys_.emplace_back(std::move(keys)).span();
    if (name == "allow") request_.allow = kept;
    if (name == "own") request_.own = kept;
    if (name == "deny") Deny(kept);
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<KeyLists> Keep(absl::StatusOr<KeyListViews> read) {
    CARLS_RETURN_IF_ERROR(read.status());
    return lists_.emplace_back(*std::move(read)).lists();
  }

  void Deny(Keys keys) {
    denied_.insert(denied_.end(), keys.begin(), keys.end());
    request_.deny = denied_;
  }

  absl::Status ReadExclude(int index) {
    const auto lists =
        Keep(call_.ReadBroadcastLists(index, "exclude", leading_));
    if (!lists.ok() && !request_.temperature &&
        absl::StartsWith(lists.status().message(), "exclude has"))
      return Invalid(lists.status().message(),
                     " To leave one list out for all queries, use deny.");
    CARLS_RETURN_IF_ERROR(lists.status());
    if (lists->size() == request_.exclude.size()) {
      request_.exclude = *lists;
    } else if (!request_.temperature) {
      Deny(lists->keys);
    } else {
      CARLS_RETURN_IF_ERROR(CheckMemory(
          2.0 * sizeof(Key) * lists->keys.size() * request_.exclude.size(),
          "exclude"));
      KeyListViews& repeated = no_lists_;
      for (size_t q = 1; q < repeated.starts.size(); ++q) {
        repeated.keys.insert(repeated.keys.end(), lists->keys.begin(),
                             lists->keys.end());
        repeated.starts[q] = repeated.keys.size();
      }
      request_.exclude = repeated.lists();
    }
    return absl::OkStatus();
  }

  absl::Status ReadTags(absl::string_view name, int index) {
    auto& field = name == "with_tags"      ? request_.with_tags
                  : name == "with_any_tag" ? request_.with_any_tag
                                           : request_.without_tags;
    if (const tf::Tensor& tags = call_.input(index);
        tags.dims() == 0 && tags.dtype() == tf::DT_STRING &&
        tags.scalar<tf::tstring>()().empty())
      return Invalid(name, " is \"\", which is padding and no tag.");
    const bool one = call_.input(index).dims() <= 1 &&
                     call_.input(index + 1).NumElements() == 0;
    CARLS_ASSIGN_OR_RETURN(
        field, Keep(call_.ReadBroadcastLists(
                   index, name, one ? tf::TensorShape() : leading_, true)));
    return absl::OkStatus();
  }

  const Tensors& call_;
  const tf::TensorShape& leading_;
  SearchRequest& request_;
  KeyListViews no_lists_;
  std::list<KeyListViews> lists_;
  std::list<Buffer<Key>> keys_;
  std::vector<Key> denied_;
};

}  // namespace carls
