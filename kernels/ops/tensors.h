// Converts an op's tensors and attributes. What fails throws a Failure, which
// becomes the op's status.
#pragma once

#include "kernels/base/cancellation.h"
#include "kernels/base/status.h"
#include "kernels/model/similarity.h"
#include "kernels/ops/shapes.h"
#include "kernels/table/arguments.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace carls {

namespace tf = tensorflow;

template <class T = std::string>
T Attr(const tf::NodeDef& op, absl::string_view name) {
  T value;
  Raise(tf::GetNodeAttr(op, name, &value));
  return value;
}
// The attribute "sampler", a serialized NegativeSamplerConfig.
Sampler SamplerAttr(const tf::NodeDef& op);
// Whether the attribute "similarity" is "cosine".
bool CosineAttr(const tf::NodeDef& op);

// Those of one execution of an op. Inputs and outputs go by their index; `name`
// is the argument's name in Python, for errors.
class Tensors : public Results {
 public:
  Tensors(tf::OpKernelContext* context, const TableOptions& options,
          Cancellation* cancellation = nullptr);

  tf::OpKernelContext* context() const { return context_; }
  const TableOptions& options() const { return options_; }
  const Threads& threads() const { return threads_; }
  Arguments arguments() const { return {options_, threads_}; }

  const tf::Tensor& input(int index) const { return context_->input(index); }
  int input_count() const { return context_->num_inputs(); }
  Shape shape(int index) const;
  template <class T = float>
  absl::Span<const T> Values(int index) const {
    const auto flat = input(index).flat<T>();
    return absl::Span<const T>(flat.data(), flat.size());
  }
  // The same, of which there must be `size`.
  template <class T = float>
  absl::Span<const T> Values(int index, absl::string_view name,
                             size_t size) const {
    const absl::Span<const T> values = Values<T>(index);
    if (values.size() != size)
      Refuse(name, " has ", values.size(), " elements, but must have ", size,
             ".");
    return values;
  }
  template <class T = float>
  Array<T> ArrayOf(int index) const {
    return {Values<T>(index), shape(index)};
  }
  KeyArray KeyArrayOf(int index) const;
  // The next input has their row splits, or is empty if they are dense.
  KeyArray ListsOf(int index) const;
  // Five inputs in a row, as CarlsAssign has them.
  AssignmentArrays AssignmentOf(int index) const;

  template <class T>
  const T& ReadScalar(int index, absl::string_view name) const {
    CheckScalar(index, name);
    return Values<T>(index)[0];
  }
  std::string ReadString(int index, absl::string_view name) const {
    return ReadScalar<tf::tstring>(index, name);
  }
  void CheckScalar(int index, absl::string_view name) const;
  // A scalar such as k.
  int64_t ReadCount(int index, absl::string_view name) const;
  // `index` is that of the temperature.
  Similarity ReadSimilarity(int index, bool cosine) const;
  ViewedKeys ReadKeys(int index, absl::string_view name = "keys") const {
    return arguments().ReadKeys(KeyArrayOf(index), name);
  }
  // Returns their shape, less the last axis.
  Shape ReadRows(int index, absl::string_view name) const {
    return arguments().ReadRows(ArrayOf(index), name);
  }
  absl::string_view ReadMemo(int index) const {
    return input(index).tensor_data();
  }

  int output_count() const { return context_->num_outputs(); }
  bool IsNeeded(int output) const { return context_->output_required(output); }
  // From `index` on, one for each value.
  template <class... T>
  void OutputScalars(int index, const T&... values) const {
    ((Output<T>(index++, {})[0] = values), ...);
  }
  // A result in the shape of an input.
  absl::Span<float> OutputLike(int index, int input) const {
    return Output<float>(index, shape(input));
  }
  KeySink OutputKeys(int index, const Shape& shape) const final;
  void OutputKeyList(int index, Keys keys) const;
  void OutputTags(int index, Keys tags) const final;
  size_t KeyBytes() const final;
  // Serves as AllocateMemo.
  auto MemoOutput(int index) const {
    return [this, index](int64_t bytes) -> absl::StatusOr<char*> {
      char* memo = nullptr;
      CARLS_RETURN_IF_ERROR(
          StatusOf([&] { memo = Output<char>(index, {bytes}).data(); }));
      return memo;
    };
  }

  // For a shard, whose outputs go to another task. TensorFlow ends the process
  // if a tensor is too large to send. A negative `most_bytes` is no limit.
  Tensors Sending(int64_t most_bytes) const;
  void CheckSendable(int64_t bytes) const;

 private:
  void* Allocate(int index, const Shape& shape, const std::type_info& type,
                 size_t element_bytes) const final;

  tf::OpKernelContext* const context_;
  const TableOptions& options_;
  const Threads threads_;
  int64_t most_bytes_ = -1;
};

// False for an eager op, which runs on the thread that called it.
bool IsInGraph(tf::OpKernelContext* context);

// An op that is not on one table.
class PlainOp : public tf::OpKernel {
 public:
  using Execution = Tensors;

  using OpKernel::OpKernel;
  void Compute(tf::OpKernelContext* context) final {
    context->SetStatus(StatusOf([&] { Run(Tensors(context, options_)); }));
  }

 protected:
  TableOptions options_;

 private:
  virtual void Run(const Tensors& call) const = 0;
};

// One that needs a table's options, but not the table. So it can run on any
// task.
struct OptionsOp : PlainOp {
  explicit OptionsOp(tf::OpKernelConstruction* context) : PlainOp(context) {
    options_ = NamedOptions(Attr(def(), "table_name"), Attr(def(), "config"));
  }
};
// Its part of an op's definition.
#define CARLS_OPTIONS_ATTRS Attr("config: string").Attr("table_name: string")

// A kernel's members read their attributes as they are made, and may throw.
template <class Kernel>
tf::OpKernel* MakeKernel(tf::OpKernelConstruction* context) {
  tf::OpKernel* kernel = nullptr;
  context->SetStatus(StatusOf([&] { kernel = new Kernel(context); }));
  return kernel;
}

#define CARLS_REGISTER_KERNEL(op, Kernel)                                \
  const tf::kernel_factory::OpKernelRegistrar op##Registrar(             \
      tf::KernelDefBuilder(#op).Device(tf::DEVICE_CPU).Build(), #Kernel, \
      MakeKernel<Kernel>)

// For a kernel without attributes of its own. The body of its Run follows.
#define CARLS_KERNEL(op, Base)                      \
  struct op##Kernel : Base {                        \
    using Base::Base;                               \
    void Run(const Execution& call) const override; \
  };                                                \
  CARLS_REGISTER_KERNEL(op, op##Kernel);            \
  void op##Kernel::Run(const Execution& call) const

}  // namespace carls
