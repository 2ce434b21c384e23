// What all ops on a table share: the resource, and access to checked tensors.
#ifndef CARLS_KERNELS_OPS_TABLE_OP_H_
#define CARLS_KERNELS_OPS_TABLE_OP_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/ops/table_resource.h"
#include "kernels/table/cancellation.h"
#include "kernels/table/similarity.h"
#include "kernels/table/status.h"
#include "kernels/table/table.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace carls {

namespace tf = tensorflow;
using tf::shape_inference::InferenceContext;
using tf::shape_inference::ShapeHandle;

template <class T>
absl::Span<const T> Values(const tf::Tensor& tensor) {
  return {tensor.flat<T>().data(), static_cast<size_t>(tensor.NumElements())};
}

// Rows of the table's dim, under any leading shape.
struct RowsInput {
  tf::TensorShape leading;
  absl::Span<const float> values;
};

// Writes keys into a tensor. Serves as a KeySink.
class KeyOutput {
 public:
  KeyOutput() = default;
  explicit KeyOutput(tf::Tensor& tensor);
  void operator()(size_t place, Key key) const;

 private:
  tf::tstring* strings_ = nullptr;
  int64_t* integers_ = nullptr;
};

// One execution of an op. Inputs and outputs go by their index; `name` is the
// argument's name in Python, for errors.
class Call {
 public:
  Call(tf::OpKernelContext* context, TableResource& resource,
       Cancellation* cancellation);

  Table& table() const { return table_; }
  // Fails for a local table.
  absl::StatusOr<RemoteStore*> remote() const;
  const TableOptions& options() const { return table_.options(); }
  const Threads& threads() const { return threads_; }
  absl::StatusOr<Store*> store() const { return table_.Current(threads_); }
  const tf::Tensor& input(int index) const { return context_->input(index); }

  absl::StatusOr<Buffer<Key>> ReadKeys(int index, absl::string_view name) const;
  // Keys for each example of `leading`. If the next input, the row splits, is
  // empty, they are shaped as `leading`, with or without one more axis.
  absl::StatusOr<KeyListViews> ReadKeyLists(
      int index, absl::string_view name, const tf::TensorShape& leading) const;
  absl::StatusOr<RowsInput> ReadRows(int index, absl::string_view name) const;
  // Five inputs in a row, as CarlsAssign has them. The first gave `keys`.
  absl::StatusOr<Assignment> ReadAssignment(int index, Keys keys) const;
  // `index` is that of the temperature.
  absl::StatusOr<Similarity> ReadSimilarity(int index, bool cosine) const;
  // A scalar such as k.
  absl::StatusOr<int64_t> ReadCount(int index, absl::string_view name) const;

  template <class T>
  absl::StatusOr<T> ReadScalar(int index, absl::string_view name) const {
    CARLS_RETURN_IF_ERROR(CheckScalar(index, name));
    return input(index).scalar<T>()();
  }
  absl::Status CheckScalar(int index, absl::string_view name) const;

  // An output of shape `leading` followed by `trailing`.
  template <class T>
  absl::StatusOr<absl::Span<T>> Output(
      int index, const tf::TensorShape& leading,
      absl::Span<const int64_t> trailing = {}) const {
    CARLS_ASSIGN_OR_RETURN(tf::Tensor * tensor,
                           Allocate(index, leading, trailing));
    return absl::Span<T>(tensor->flat<T>().data(), tensor->NumElements());
  }
  absl::StatusOr<KeyOutput> OutputKeys(
      int index, const tf::TensorShape& leading,
      absl::Span<const int64_t> trailing = {}) const;
  template <class T>
  absl::Status OutputScalar(int index, T value) const {
    CARLS_ASSIGN_OR_RETURN(const absl::Span<T> output, Output<T>(index, {}));
    output[0] = value;
    return absl::OkStatus();
  }

  // An output that serves as AllocateMemo, and a memo as an input.
  auto MemoOutput(int index) const {
    return [this, index](int64_t bytes) -> absl::StatusOr<char*> {
      CARLS_ASSIGN_OR_RETURN(const auto memo,
                             Output<uint8_t>(index, {}, {bytes}));
      return reinterpret_cast<char*>(memo.data());
    };
  }
  absl::string_view ReadMemo(int index) const {
    return input(index).tensor_data();
  }
  bool IsNeeded(int output) const { return context_->output_required(output); }

  // What a key takes in a tensor, if it is short.
  size_t KeyBytes() const {
    return options().key_type == KeyType::kString ? sizeof(tf::tstring)
                                                  : sizeof(int64_t);
  }

  // Queues a gradient whose loss scale is the input `scale`, and outputs the
  // anchor's gradient: zero, or NaN if the step overflowed and is skipped.
  absl::Status Queue(Gradient gradient, int scale, int anchor_gradient) const;

 private:
  absl::Status CheckKeyType(tf::DataType type, absl::string_view name) const;
  absl::StatusOr<tf::Tensor*> Allocate(
      int index, tf::TensorShape shape,
      absl::Span<const int64_t> trailing) const;

  tf::OpKernelContext* const context_;
  Table& table_;
  RemoteStore* const remote_;
  const Threads threads_;
};

Threads IntraOpThreads(tf::OpKernelContext* context,
                       Cancellation* cancellation = nullptr);

// An op whose first input is a table. In a graph, a call to a server waits on a
// thread of ours and holds none of TensorFlow's.
class TableOp : public tf::AsyncOpKernel {
 public:
  explicit TableOp(tf::OpKernelConstruction* context)
      : AsyncOpKernel(context) {}

  // After an asynchronous op the executor changes threads, which a process with
  // only local tables need not pay for.
  tf::AsyncOpKernel* AsAsync() final {
    return TableResource::AnyWasRemote() ? this : nullptr;
  }
  void Compute(tf::OpKernelContext* context) final;
  void ComputeAsync(tf::OpKernelContext* context, DoneCallback done) final;

 private:
  absl::Status RunOn(tf::OpKernelContext* context,
                     TableResource& resource) const;
  virtual absl::Status Run(const Call& call) const = 0;
};

// The attribute "sampler", a serialized NegativeSamplerConfig.
absl::StatusOr<Sampler> SamplerAttr(tf::OpKernelConstruction* context);
// Whether the attribute "similarity" is "cosine".
absl::StatusOr<bool> CosineAttr(tf::OpKernelConstruction* context);

#define CARLS_REGISTER_KERNEL(name, kernel) \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_CPU), kernel)

absl::Status ScalarOutputs(InferenceContext* context);

// For shape functions: an input's shape less its last axis, and a shape with
// one more, whose size is an int attribute or a scalar input.
absl::StatusOr<ShapeHandle> LeadingShape(InferenceContext* context, int input);
absl::StatusOr<ShapeHandle> AppendDim(InferenceContext* context,
                                      ShapeHandle shape);
absl::StatusOr<ShapeHandle> AppendCount(InferenceContext* context,
                                        ShapeHandle shape, int input);

}  // namespace carls

#endif  // CARLS_KERNELS_OPS_TABLE_OP_H_
