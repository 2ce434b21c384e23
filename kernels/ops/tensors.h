// Converts an op's tensors and attributes. What fails throws a Failure, which
// becomes the op's status.
#pragma once

#include "kernels/base/cancellation.h"
#include "kernels/model/similarity.h"
#include "kernels/ops/signature.h"
#include "kernels/platform/guarded.h"
#include "kernels/table/arguments.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace carls {

template <class T = std::string>
T Attr(const tf::NodeDef& op, absl::string_view name) {
  T value;
  Raise(tf::GetNodeAttr(op, name, &value));
  return value;
}
// The attribute "sampler", a serialized NegativeSamplerConfig.
Sampler SamplerAttr(const tf::NodeDef& op);

// An input by its name in the signature, and its place if that is a list.
struct Input {
  Input(const char* name, size_t place = 0) : name(name), place(place) {}

  const char* name;
  size_t place;
};

// Those of one execution of an op. Outputs go by their index.
class Tensors : public Results {
 public:
  Tensors(tf::OpKernelContext* context, const TableOptions& options,
          Cancellation* cancellation = nullptr);

  tf::OpKernelContext* context() const { return context_; }
  const TableOptions& options() const { return options_; }
  const Threads& threads() const { return threads_; }
  Arguments arguments() const { return {options_, threads_}; }

  template <class T = std::string>
  T Attr(absl::string_view name) const {
    return carls::Attr<T>(context_->op_kernel().def(), name);
  }

  tf::OpInputList list(const char* name) const;
  const tf::Tensor& tensor(Input input) const;
  Shape shape(Input input) const { return tensor(input).shape().dim_sizes(); }
  template <class T = float>
  absl::Span<const T> Values(Input input) const {
    const tf::Tensor& given = tensor(input);
    if (given.dtype() != tf::DataTypeToEnum<T>::value)
      Refuse(input.name, " must not be ", DataTypeString(given.dtype()), ".");
    return absl::Span<const T>(given.flat<T>().data(), given.NumElements());
  }
  // The same, of which there must be `size`.
  template <class T = float>
  absl::Span<const T> Values(Input input, size_t size) const {
    const absl::Span<const T> values = Values<T>(input);
    if (values.size() != size)
      Refuse(input.name, " has ", values.size(), " elements, but must have ",
             size, ".");
    return values;
  }
  std::vector<std::string> Strings(Input input) const;
  template <class T = float>
  Array<T> ArrayOf(Input input) const {
    return {Values<T>(input), shape(input)};
  }
  KeyArray KeyArrayOf(Input input) const;
  // `splits` is empty if they are dense.
  KeyArray ListsOf(Input keys, Input splits) const;
  // From kAssignment.
  AssignmentArrays ReadAssignment() const;

  template <class T = float>
  const T& ReadScalar(Input input) const {
    CheckScalar(input);
    return Values<T>(input)[0];
  }
  std::string ReadString(Input input) const {
    return ReadScalar<tf::tstring>(input);
  }
  void CheckScalar(Input input) const;
  // A scalar such as k.
  size_t ReadCount(Input input) const;
  // From the attribute of that name and the input "temperature".
  Similarity ReadSimilarity() const;
  ViewedKeys ReadKeys(Input input = "keys") const {
    return arguments().ReadKeys(KeyArrayOf(input), input.name);
  }
  // Those of a loss. Returns their shape, less the last axis.
  Shape ReadRows(Input input) const {
    return arguments().ReadRows(ArrayOf(input), input.name, true);
  }
  absl::string_view Bytes(Input input) const {
    return tensor(input).tensor_data();
  }

  int output_count() const { return context_->num_outputs(); }
  bool IsNeeded(int output) const { return context_->output_required(output); }
  // From `index` on, one for each value.
  template <class... T>
  void OutputScalars(int index, const T&... values) const {
    ((Output<T>(index++, {})[0] = values), ...);
  }
  // A result in the shape of an input.
  absl::Span<float> OutputLike(int index, Input input) const {
    return Output<float>(index, shape(input));
  }
  KeySink OutputKeys(int index, const Shape& shape) const final;
  void OutputKeyList(int index, Keys keys) const;
  void OutputTags(int index, Keys tags) const final;
  size_t KeyBytes() const final;
  // Serves as AllocateMemo.
  auto MemoOutput(int index) const {
    return [this, index](int64_t bytes) {
      return Output<char>(index, {bytes}).data();
    };
  }

  // For a shard, whose outputs go to another task. TensorFlow ends the process
  // if a tensor is too large to send. The limit is the attribute kMostBytes.
  Tensors Sending() const;
  bool is_sending() const { return most_bytes_ >= 0; }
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
    context->SetStatus(Guarded([&] { Run(Tensors(context, options_)); }));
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
inline const Specs kOptions = {"config: string", "table_name: string"};

inline const Specs kKeys = {"keys: key_type"};
inline const Specs kKeyType = {"key_type: {string, int64}"};
inline const Specs kSimilarity = {"similarity: {'dot', 'cosine'}"};
inline const Specs kMostBytes = {"most_bytes: int = -1"};
// `counts` and `slots` may be empty. See Assignment.
inline const Specs kAssignment = {"keys: key_type", "values: float",
                                  "counts: int64", "slots: float",
                                  "first_slot: int64"};

// A kernel's members read their attributes as they are made, and may throw.
template <class Kernel>
tf::OpKernel* MakeKernel(tf::OpKernelConstruction* context) {
  tf::OpKernel* kernel = nullptr;
  context->SetStatus(Guarded([&] { kernel = new Kernel(context); }));
  return kernel;
}

bool RegisterOp(const char* name, std::initializer_list<SignaturePart> parts,
                tf::OpKernel* (*make_kernel)(tf::OpKernelConstruction*));

// Defines an op by the parts of its signature. Its kernel derives from `Base`,
// and the body of its Run follows. Without Shapes, the shapes are unknown.
#define CARLS_OP(name, Base, ...)                                 \
  struct name##Kernel : Base {                                    \
    using Base::Base;                                             \
    void Run(const Execution& call) const override;               \
  };                                                              \
  [[maybe_unused]] const bool name##IsRegistered =                \
      RegisterOp(#name, {__VA_ARGS__}, MakeKernel<name##Kernel>); \
  void name##Kernel::Run(const Execution& call) const

}  // namespace carls
