// Checked access to an op's tensors and attributes, and parts of shape
// functions.
#pragma once

#include <algorithm>

#include "absl/status/statusor.h"
#include "kernels/base/cancellation.h"
#include "kernels/base/memory.h"
#include "kernels/base/status.h"
#include "kernels/base/threads.h"
#include "kernels/model/assignment.h"
#include "kernels/model/keys.h"
#include "kernels/model/options.h"
#include "kernels/model/similarity.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace carls {

namespace tf = tensorflow;
using tf::shape_inference::InferenceContext;
using tf::shape_inference::ShapeHandle;

template <class... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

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

// Those of one execution of an op. Inputs and outputs go by their index; `name`
// is the argument's name in Python, for errors.
class Tensors {
 public:
  Tensors(tf::OpKernelContext* context, const TableOptions& options,
          Cancellation* cancellation = nullptr);

  const TableOptions& options() const { return options_; }
  const Threads& threads() const { return threads_; }
  const tf::Tensor& input(int index) const { return context_->input(index); }
  int input_count() const { return context_->num_inputs(); }
  int output_count() const { return context_->num_outputs(); }

  // With `tags`, they are strings whatever the table's keys are.
  absl::StatusOr<Buffer<Key>> ReadKeys(int index, absl::string_view name,
                                       bool tags = false) const;
  // The input is of strings. An error calls each `one`.
  absl::StatusOr<Buffer<Key>> ReadStrings(
      int index, absl::string_view name, absl::string_view one = "a key") const;
  // Keys for each example of `leading`. If the next input, the row splits, is
  // empty, they are shaped as `leading`, with or without one more axis.
  absl::StatusOr<KeyListViews> ReadKeyLists(int index, absl::string_view name,
                                            const tf::TensorShape& leading,
                                            bool tags = false) const;
  // The same, or one list for all examples if it has shape [1, n].
  absl::StatusOr<KeyListViews> ReadBroadcastLists(
      int index, absl::string_view name, const tf::TensorShape& leading,
      bool tags = false) const;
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
  absl::Status CheckSize(int index, absl::string_view name, size_t size) const;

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

  template <class T>
  absl::Status OutputCopy(int index, absl::Span<const T> values) const {
    CARLS_ASSIGN_OR_RETURN(
        const auto output,
        Output<T>(index, {}, {static_cast<int64_t>(values.size())}));
    std::copy(values.begin(), values.end(), output.begin());
    return absl::OkStatus();
  }
  absl::Status OutputKeyList(int index, Keys keys) const;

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
  size_t OutputBytes(int index) const {
    return context_->mutable_output(index)->TotalBytes();
  }
  // For a shard's output that goes to another task. TensorFlow ends the process
  // if a tensor is too large to send. A negative `most_bytes` is no limit.
  absl::Status CheckGathered(int64_t bytes, int64_t most_bytes) const;
  bool IsNeeded(int output) const { return context_->output_required(output); }

  // What a key takes in a tensor, if it is short.
  size_t KeyBytes() const {
    return options().key_type == KeyType::kString ? sizeof(tf::tstring)
                                                  : sizeof(int64_t);
  }

  absl::Status CheckKeyType(tf::DataType type, absl::string_view name) const;

 protected:
  tf::OpKernelContext* context() const { return context_; }

 private:
  absl::StatusOr<tf::Tensor*> Allocate(
      int index, tf::TensorShape shape,
      absl::Span<const int64_t> trailing) const;

  tf::OpKernelContext* const context_;
  const TableOptions& options_;
  const Threads threads_;
};

// False for an eager op, which runs on the thread that called it.
bool IsInGraph(tf::OpKernelContext* context);

Threads IntraOpThreads(tf::OpKernelContext* context,
                       Cancellation* cancellation = nullptr);

// An op that needs a table's options, from the attributes "config" and
// "table_name", but not the table. So it can run on any task.
class OptionsOp : public tf::OpKernel {
 public:
  explicit OptionsOp(tf::OpKernelConstruction* context);
  void Compute(tf::OpKernelContext* context) final;

 private:
  virtual absl::Status Run(const Tensors& call) const = 0;

  TableOptions options_;
};

absl::StatusOr<TableOptions> OptionsAttrs(tf::OpKernelConstruction* context);
// The attribute "sampler", a serialized NegativeSamplerConfig.
absl::StatusOr<Sampler> SamplerAttr(tf::OpKernelConstruction* context);
// Whether the attribute "similarity" is "cosine".
absl::StatusOr<bool> CosineAttr(tf::OpKernelConstruction* context);

// What an OptionsOp needs in its definition.
#define CARLS_OPTIONS_ATTRS Attr("config: string").Attr("table_name: string")

#define CARLS_REGISTER_KERNEL(name, kernel) \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_CPU), kernel)

absl::Status ScalarOutputs(InferenceContext* context);
absl::Status VectorOutputs(InferenceContext* context);

// For shape functions: an input's shape less its last axis, and a shape with
// one more, whose size is an int attribute or a scalar input.
absl::StatusOr<ShapeHandle> LeadingShape(InferenceContext* context, int input);
absl::StatusOr<ShapeHandle> AppendDim(InferenceContext* context,
                                      ShapeHandle shape);
absl::StatusOr<ShapeHandle> AppendCount(InferenceContext* context,
                                        ShapeHandle shape, int input);

}  // namespace carls
