#include "kernels/ops/tensors.h"

#include "kernels/base/limits.h"
#include "kernels/config/config.h"
#include "kernels/platform/thread_pool.h"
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

Sampler SamplerAttr(const tf::NodeDef& op) {
  return ValueOf(ParseSampler(Attr(op, "sampler")));
}

bool CosineAttr(const tf::NodeDef& op) {
  return Attr(op, "similarity") == "cosine";
}

bool IsInGraph(tf::OpKernelContext* context) {
  return context->executor_type() != "SINGLE_THREADED_EXECUTOR";
}

Tensors::Tensors(tf::OpKernelContext* context, const TableOptions& options,
                 Cancellation* cancellation)
    : context_(context),
      options_(options),
      threads_(IntraOpThreads(context, cancellation)) {}

Shape Tensors::shape(int index) const {
  return input(index).shape().dim_sizes();
}

KeyArray Tensors::KeyArrayOf(int index) const {
  return input(index).dtype() == tf::DT_STRING
             ? KeyArray::OfStrings(Values<tf::tstring>(index), shape(index))
             : KeyArray::Of(Values<int64_t>(index), shape(index));
}

KeyArray Tensors::ListsOf(int index) const {
  KeyArray keys = KeyArrayOf(index);
  keys.splits = Values<int64_t>(index + 1);
  if (keys.is_ragged()) keys.shape.clear();
  return keys;
}

AssignmentArrays Tensors::AssignmentOf(int index) const {
  AssignmentArrays rows = {KeyArrayOf(index), ArrayOf(index + 1)};
  if (input(index + 2).NumElements() > 0)
    rows.counts = ArrayOf<int64_t>(index + 2);
  if (input(index + 3).NumElements() > 0) rows.slots = ArrayOf(index + 3);
  rows.first_slot = ReadScalar<int64_t>(index + 4, "first_slot");
  return rows;
}

void Tensors::CheckScalar(int index, absl::string_view name) const {
  if (input(index).dims() != 0)
    Refuse(name, " has shape ", ShapeText(shape(index)),
           ", but must be a scalar.");
}

int64_t Tensors::ReadCount(int index, absl::string_view name) const {
  const int64_t count = ReadScalar<int64_t>(index, name);
  Raise(CheckRange(name, count, 1, kMaxCount));
  return count;
}

Similarity Tensors::ReadSimilarity(int index, bool cosine) const {
  const float temperature = ReadScalar<float>(index, "temperature");
  Raise(CheckPositive("temperature", temperature));
  return {cosine, temperature};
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

Tensors Tensors::Sending(int64_t most_bytes) const {
  Tensors limited = *this;
  limited.most_bytes_ = most_bytes;
  return limited;
}

void Tensors::CheckSendable(int64_t bytes) const {
  if (most_bytes_ < 0 || bytes <= most_bytes_) return;
  Raise(absl::ResourceExhaustedError(absl::StrCat(
      "A shard of table \"", options_.name, "\" holds ", bytes,
      " bytes or more, but TensorFlow can send ", most_bytes_,
      " between tasks. Use save or a checkpoint, which each shard writes for "
      "itself, and Table.load to read that.")));
}

}  // namespace carls
