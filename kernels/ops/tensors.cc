#include "kernels/ops/tensors.h"

#include "kernels/base/limits.h"
#include "kernels/config/config.h"
#include "kernels/platform/thread_pool.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/platform/threadpool.h"
#include "tensorflow/core/util/work_sharder.h"

namespace carls {
namespace {

Threads IntraOpThreads(tf::OpKernelContext* context,
                       Cancellation* cancellation) {
  const auto* pool = context->device()->tensorflow_cpu_worker_threads();
  return Threads(
      std::max(1, std::min({pool->num_threads, tf::GetPerThreadMaxParallelism(),
                            ThreadLimit()})),
      [pool](std::function<void()> task) {
        pool->workers->Schedule(std::move(task));
      },
      cancellation);
}

// Whether an output takes strings. It must have the table's key type.
bool TakesStrings(const Tensors& call, int index) {
  const bool strings =
      call.context()->expected_output_dtype(index) == tf::DT_STRING;
  call.arguments().CheckKeyType(strings ? KeyType::kString : KeyType::kInt64,
                                "The output");
  return strings;
}

}  // namespace

bool RegisterOp(const char* name, std::initializer_list<SignaturePart> parts,
                tf::OpKernel* (*make_kernel)(tf::OpKernelConstruction*)) {
  tf::OpDefBuilder op(name);
  for (const SignaturePart& part : parts) part(op);
  tf::OpRegistry::Global()->Register([op](tf::OpRegistrationData* data) {
    const absl::Status status = op.Finalize(data);
    if (!data->shape_inference_fn)
      data->shape_inference_fn = tf::shape_inference::UnknownShape;
    return status;
  });
  const tf::kernel_factory::OpKernelRegistrar kernel(
      tf::KernelDefBuilder(name).Device(tf::DEVICE_CPU).Build(), name,
      make_kernel);
  return true;
}

bool IsInGraph(tf::OpKernelContext* context) {
  return context->executor_type() != "SINGLE_THREADED_EXECUTOR";
}

Tensors::Tensors(tf::OpKernelContext* context, const TableOptions& options,
                 Cancellation* cancellation)
    : context_(context),
      options_(options),
      threads_(IntraOpThreads(context, cancellation)) {}

Sampler SamplerAttr(const tf::NodeDef& op) {
  return ParseSampler(Attr(op, "sampler"));
}

tf::OpInputList Tensors::list(const char* name) const {
  tf::OpInputList tensors;
  Raise(context_->input_list(name, &tensors));
  return tensors;
}

const tf::Tensor& Tensors::tensor(Input input) const {
  const tf::OpInputList tensors = list(input.name);
  if (input.place >= static_cast<size_t>(tensors.size()))
    Refuse(input.name, " has ", tensors.size(), " tensors, which is too few.");
  return tensors[input.place];
}

std::vector<std::string> Tensors::Strings(Input input) const {
  const auto strings = Values<tf::tstring>(input);
  return {strings.begin(), strings.end()};
}

KeyArray Tensors::KeyArrayOf(Input input) const {
  return tensor(input).dtype() == tf::DT_STRING
             ? KeyArray::OfStrings(Values<tf::tstring>(input), shape(input))
             : KeyArray::Of(Values<int64_t>(input), shape(input));
}

KeyArray Tensors::ListsOf(Input keys, Input splits) const {
  KeyArray lists = KeyArrayOf(keys);
  lists.splits = Values<int64_t>(splits);
  if (lists.is_ragged()) lists.shape.clear();
  return lists;
}

AssignmentArrays Tensors::ReadAssignment() const {
  AssignmentArrays rows = {KeyArrayOf("keys"), ArrayOf("values")};
  if (!Bytes("counts").empty()) rows.counts = ArrayOf<int64_t>("counts");
  if (!Bytes("slots").empty()) rows.slots = ArrayOf("slots");
  rows.first_slot = ReadScalar<int64_t>("first_slot");
  rows.biased = Attr<bool>("biased");
  return rows;
}

void Tensors::CheckScalar(Input input) const {
  if (tensor(input).dims() != 0)
    Refuse(input.name, " has shape ", ShapeText(shape(input)),
           ", but must be a scalar.");
}

size_t Tensors::ReadCount(Input input) const {
  const int64_t count = ReadScalar<int64_t>(input);
  CheckRange(input.name, count, 1, kMaxCount);
  return count;
}

Similarity Tensors::ReadSimilarity() const {
  const float temperature = ReadScalar("temperature");
  CheckPositive("temperature", temperature);
  return {Attr("similarity") == "cosine", temperature, options_.bias};
}

void* Tensors::Allocate(int index, const Shape& sizes, const std::type_info&,
                        size_t element_bytes) const {
  tf::TensorShape shape;
  Raise(tf::TensorShape::BuildTensorShape(sizes, &shape));
  CheckSendable(shape.num_elements() * element_bytes);
  tf::Tensor* tensor;
  Raise(context_->allocate_output(index, shape, &tensor));
  return tensor->data();
}

KeySink Tensors::OutputKeys(int index, const Shape& shape) const {
  if (TakesStrings(*this, index))
    return [to = Output<tf::tstring>(index, shape).data()](size_t i, Key key) {
      to[i] = key;
    };
  return [to = Output<int64_t>(index, shape).data()](size_t i, Key key) {
    to[i] = Int64Value(key);
  };
}

void Tensors::OutputKeyList(int index, Keys keys) const {
  if (TakesStrings(*this, index)) return OutputTags(index, keys);
  const auto to = Output<int64_t>(index, {static_cast<int64_t>(keys.size())});
  for (size_t i = 0; i < keys.size(); ++i) to[i] = Int64Value(keys[i]);
}

void Tensors::OutputTags(int index, Keys tags) const {
  const auto output =
      Output<tf::tstring>(index, {static_cast<int64_t>(tags.size())});
  std::copy(tags.begin(), tags.end(), output.begin());
}

size_t Tensors::KeyBytes() const {
  return options_.key_type == KeyType::kString ? sizeof(tf::tstring)
                                               : sizeof(int64_t);
}

Tensors Tensors::Sending() const {
  Tensors limited = *this;
  limited.most_bytes_ = Attr<int64_t>("most_bytes");
  return limited;
}

void Tensors::CheckSendable(int64_t bytes) const {
  if (!is_sending() || bytes <= most_bytes_) return;
  Fail(Code::kResourceExhausted, "A shard of table \"", options_.name,
       "\" holds ", bytes, " bytes or more, but TensorFlow can send ",
       most_bytes_,
       " between tasks. Use save or a checkpoint, which each shard writes for "
       "itself, and Table.load to read that.");
}

}  // namespace carls
