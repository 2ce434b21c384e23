#include "kernels/ops/tensors.h"

#include <atomic>

#include "absl/strings/str_cat.h"
#include "kernels/base/limits.h"
#include "kernels/config/config.h"
#include "kernels/io/guarded.h"
#include "tensorflow/core/platform/threadpool.h"
#include "tensorflow/core/util/work_sharder.h"

namespace carls {

bool IsInGraph(tf::OpKernelContext* context) {
  return context->executor_type() != "SINGLE_THREADED_EXECUTOR";
}

Threads IntraOpThreads(tf::OpKernelContext* context,
                       Cancellation* cancellation) {
  const auto* pool = context->device()->tensorflow_cpu_worker_threads();
  return Threads(
      std::max(1,
               std::min(pool->num_threads, tf::GetPerThreadMaxParallelism())),
      [pool](std::function<void()> task) {
        pool->workers->Schedule(std::move(task));
      },
      cancellation);
}

KeyOutput::KeyOutput(tf::Tensor& tensor) {
  if (tensor.dtype() == tf::DT_STRING) {
    strings_ = tensor.flat<tf::tstring>().data();
  } else {
    integers_ = tensor.flat<int64_t>().data();
  }
}

void KeyOutput::operator()(size_t place, Key key) const {
  if (strings_ != nullptr) {
    strings_[place].assign(key.data(), key.size());
  } else {
    integers_[place] = Int64Value(key);
  }
}

Tensors::Tensors(tf::OpKernelContext* context, const TableOptions& options,
                 Cancellation* cancellation)
    : context_(context),
      options_(options),
      threads_(IntraOpThreads(context, cancellation)) {}

absl::Status Tensors::CheckKeyType(tf::DataType type,
                                   absl::string_view name) const {
  const tf::DataType own =
      options().key_type == KeyType::kString ? tf::DT_STRING : tf::DT_INT64;
  if (type == own) return absl::OkStatus();
  return Invalid(name, " has dtype ", tf::DataTypeString(type),
                 ", but table \"", options().name, "\" has ",
                 tf::DataTypeString(own), " keys.");
}

absl::StatusOr<Buffer<Key>> Tensors::ReadKeys(int index, absl::string_view name,
                                              bool tags) const {
  const tf::Tensor& tensor = input(index);
  if (!tags) CARLS_RETURN_IF_ERROR(CheckKeyType(tensor.dtype(), name));
  if (tags && tensor.dtype() != tf::DT_STRING)
    return Invalid(name, " has dtype ", tf::DataTypeString(tensor.dtype()),
                   ", but tags are strings.");
  if (tensor.NumElements() > kMaxBatch) {
    return Invalid(name, " has ", tensor.NumElements(), " keys, but may have ",
                   kMaxBatch, ".");
  }
  if (tensor.dtype() == tf::DT_STRING)
    return ReadStrings(index, name, tags ? "a tag" : "a key");
  const auto integers = Values<int64_t>(tensor);
  Buffer<Key> keys(integers.size());
  std::transform(integers.begin(), integers.end(), keys.begin(), Int64Key);
  return keys;
}

absl::StatusOr<Buffer<Key>> Tensors::ReadStrings(int index,
                                                 absl::string_view name,
                                                 absl::string_view one) const {
  const auto strings = Values<tf::tstring>(input(index));
  Buffer<Key> keys(strings.size());
  std::atomic<bool> too_long = false;
  threads_.For(keys.size(), 8 * Grain(0), [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      keys[i] = Key(strings[i].data(), strings[i].size());
      if (keys[i].size() > kMaxKeyBytes) too_long = true;
    }
  });
  if (!too_long) return keys;
  const Key* bad = std::find_if(keys.begin(), keys.end(), [](Key key) {
    return key.size() > kMaxKeyBytes;
  });
  return Invalid(name, " holds ", one, " of ", bad->size(), " bytes, at place ",
                 bad - keys.data(), ", but ", one, " may have ", kMaxKeyBytes,
                 ".");
}

absl::StatusOr<KeyListViews> Tensors::ReadKeyLists(
    int index, absl::string_view name, const tf::TensorShape& leading,
    bool tags) const {
  KeyListViews result;
  CARLS_ASSIGN_OR_RETURN(const Buffer<Key> keys, ReadKeys(index, name, tags));
  result.keys.assign(keys.begin(), keys.end());
  const size_t examples = leading.num_elements();
  const auto splits = Values<int64_t>(input(index + 1));
  if (!splits.empty()) {
    if (splits.size() - 1 != examples) {
      return Invalid(name, " has ", splits.size() - 1, " rows, but inputs has ",
                     examples, ".");
    }
    if (!AreRowSplits(splits, result.keys.size())) {
      return Invalid("The row splits of ", name, " must rise from 0 to ",
                     result.keys.size(), ".");
    }
    result.starts.assign(splits.begin(), splits.end());
    return result;
  }
  tf::TensorShape shape = input(index).shape();
  if (shape.dims() == leading.dims() + 1) shape.RemoveLastDims(1);
  if (shape != leading) {
    return Invalid(name, " has shape ", input(index).shape().DebugString(),
                   ", but to match inputs it must have shape ",
                   leading.DebugString(), ", with or without one more axis.");
  }
  const size_t width = examples == 0 ? 0 : result.keys.size() / examples;
  for (size_t i = 0; i <= examples; ++i) result.starts.push_back(i * width);
  return result;
}

absl::StatusOr<KeyListViews> Tensors::ReadBroadcastLists(
    int index, absl::string_view name, const tf::TensorShape& leading,
    bool tags) const {
  const tf::TensorShape& shape = input(index).shape();
  const int64_t splits = input(index + 1).NumElements();
  const bool one = splits == 2 || (splits == 0 && shape.dims() == 2 &&
                                   shape.dim_size(0) == 1 && shape != leading);
  return ReadKeyLists(index, name, one ? tf::TensorShape({1}) : leading, tags);
}

absl::StatusOr<RowsInput> Tensors::ReadRows(int index,
                                            absl::string_view name) const {
  const tf::Tensor& tensor = input(index);
  if (tensor.dims() == 0 ||
      tensor.dim_size(tensor.dims() - 1) != options().dim) {
    return Invalid(name, " has shape ", tensor.shape().DebugString(),
                   ", but its last dimension must be ", options().dim,
                   ", the dim of table \"", options().name, "\".");
  }
  RowsInput rows = {tensor.shape(), Values<float>(tensor)};
  rows.leading.RemoveLastDims(1);
  if (rows.leading.num_elements() > kMaxBatch) {
    return Invalid(name, " has ", rows.leading.num_elements(),
                   " rows, but may have ", kMaxBatch, ".");
  }
  return rows;
}

absl::StatusOr<Assignment> Tensors::ReadAssignment(int index, Keys keys) const {
  const tf::TensorShape& shape = input(index).shape();
  const auto mismatch = [&](absl::string_view name, int offset) {
    return Invalid(name, " has shape ",
                   input(index + offset).shape().DebugString(),
                   ", but must have one row for each of keys, of shape ",
                   shape.DebugString(), ".");
  };
  CARLS_ASSIGN_OR_RETURN(const RowsInput rows, ReadRows(index + 1, "values"));
  if (rows.leading != shape) return mismatch("values", 1);
  const tf::Tensor& counts = input(index + 2);
  if (counts.NumElements() > 0 && counts.shape() != shape)
    return mismatch("counts", 2);
  const tf::Tensor& slots = input(index + 3);
  if (slots.NumElements() > 0 &&
      (slots.dims() != shape.dims() + 1 ||
       !tf::TensorShapeUtils::StartsWith(slots.shape(), shape)))
    return mismatch("slots", 3);
  CARLS_ASSIGN_OR_RETURN(const int64_t first,
                         ReadScalar<int64_t>(index + 4, "first_slot"));
  return Assignment{keys, rows.values, Values<int64_t>(counts),
                    Values<float>(slots), first};
}

absl::Status Tensors::CheckSize(int index, absl::string_view name,
                                size_t size) const {
  if (static_cast<size_t>(input(index).NumElements()) == size)
    return absl::OkStatus();
  return Invalid(name, " has ", input(index).NumElements(),
                 " elements, but must have ", size, ".");
}

absl::Status Tensors::CheckGathered(int64_t bytes, int64_t most_bytes) const {
  if (most_bytes < 0 || bytes <= most_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "A shard of table \"", options().name, "\" holds ", bytes,
      " bytes or more, but TensorFlow can send ", most_bytes,
      " between tasks. Use save or a checkpoint, which each shard writes for "
      "itself, and Table.load to read that."));
}

absl::Status Tensors::CheckScalar(int index, absl::string_view name) const {
  if (input(index).dims() == 0) return absl::OkStatus();
  return Invalid(name, " has shape ", input(index).shape().DebugString(),
                 ", but must be a scalar.");
}

absl::StatusOr<Similarity> Tensors::ReadSimilarity(int index,
                                                   bool cosine) const {
  CARLS_ASSIGN_OR_RETURN(const float temperature,
                         ReadScalar<float>(index, "temperature"));
  CARLS_RETURN_IF_ERROR(CheckPositive("temperature", temperature));
  return Similarity{cosine, temperature};
}

absl::StatusOr<int64_t> Tensors::ReadCount(int index,
                                           absl::string_view name) const {
  CARLS_ASSIGN_OR_RETURN(const int64_t count, ReadScalar<int64_t>(index, name));
  CARLS_RETURN_IF_ERROR(CheckRange(name, count, 1, kMaxCount));
  return count;
}

absl::StatusOr<tf::Tensor*> Tensors::Allocate(
    int index, tf::TensorShape shape,
    absl::Span<const int64_t> trailing) const {
  for (int64_t size : trailing)
    CARLS_RETURN_IF_ERROR(shape.AddDimWithStatus(size));
  const tf::DataType type = context_->expected_output_dtype(index);
  const double element =
      type == tf::DT_STRING ? sizeof(tf::tstring) : tf::DataTypeSize(type);
  if (absl::Status status = CheckMemory(element * shape.num_elements(), "");
      !status.ok()) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "An output of shape ", shape.DebugString(), status.message()));
  }
  tf::Tensor* tensor;
  CARLS_RETURN_IF_ERROR(context_->allocate_output(index, shape, &tensor));
  return tensor;
}

absl::StatusOr<KeyOutput> Tensors::OutputKeys(
    int index, const tf::TensorShape& leading,
    absl::Span<const int64_t> trailing) const {
  CARLS_RETURN_IF_ERROR(
      CheckKeyType(context_->expected_output_dtype(index), "The output"));
  CARLS_ASSIGN_OR_RETURN(tf::Tensor * tensor,
                         Allocate(index, leading, trailing));
  return KeyOutput(*tensor);
}

absl::Status Tensors::OutputKeyList(int index, Keys keys) const {
  CARLS_ASSIGN_OR_RETURN(
      const KeyOutput output,
      OutputKeys(index, {}, {static_cast<int64_t>(keys.size())}));
  for (size_t i = 0; i < keys.size(); ++i) output(i, keys[i]);
  return absl::OkStatus();
}

OptionsOp::OptionsOp(tf::OpKernelConstruction* context) : OpKernel(context) {
  OP_REQUIRES_VALUE(options_, context, OptionsAttrs(context));
}

void OptionsOp::Compute(tf::OpKernelContext* context) {
  context->SetStatus(Guarded([&] { return Run(Tensors(context, options_)); }));
}

absl::StatusOr<TableOptions> OptionsAttrs(tf::OpKernelConstruction* context) {
  std::string config;
  CARLS_RETURN_IF_ERROR(context->GetAttr("config", &config));
  CARLS_ASSIGN_OR_RETURN(TableOptions options, ParseTableOptions(config));
  CARLS_RETURN_IF_ERROR(context->GetAttr("table_name", &options.name));
  return options;
}

absl::StatusOr<Sampler> SamplerAttr(tf::OpKernelConstruction* context) {
  std::string sampler;
  CARLS_RETURN_IF_ERROR(context->GetAttr("sampler", &sampler));
  return ParseSampler(sampler);
}

absl::StatusOr<bool> CosineAttr(tf::OpKernelConstruction* context) {
  std::string similarity;
  CARLS_RETURN_IF_ERROR(context->GetAttr("similarity", &similarity));
  return similarity == "cosine";
}

absl::Status ScalarOutputs(InferenceContext* context) {
  for (int i = 0; i < context->num_outputs(); ++i)
    context->set_output(i, context->Scalar());
  return absl::OkStatus();
}

absl::Status VectorOutputs(InferenceContext* context) {
  for (int i = 0; i < context->num_outputs(); ++i)
    context->set_output(i, context->Vector(context->UnknownDim()));
  return absl::OkStatus();
}

absl::StatusOr<ShapeHandle> LeadingShape(InferenceContext* context, int input) {
  ShapeHandle shape;
  CARLS_RETURN_IF_ERROR(
      context->WithRankAtLeast(context->input(input), 1, &shape));
  CARLS_RETURN_IF_ERROR(context->Subshape(shape, 0, -1, &shape));
  return shape;
}

absl::StatusOr<ShapeHandle> AppendDim(InferenceContext* context,
                                      ShapeHandle shape) {
  int64_t dim;
  CARLS_RETURN_IF_ERROR(context->GetAttr("dim", &dim));
  CARLS_RETURN_IF_ERROR(CheckRange("dim", dim, 1, kMaxDim));
  CARLS_RETURN_IF_ERROR(
      context->Concatenate(shape, context->Vector(dim), &shape));
  return shape;
}

absl::StatusOr<ShapeHandle> AppendCount(InferenceContext* context,
                                        ShapeHandle shape, int input) {
  tf::shape_inference::DimensionHandle count;
  CARLS_RETURN_IF_ERROR(context->MakeDimForScalarInput(input, &count));
  CARLS_RETURN_IF_ERROR(
      context->Concatenate(shape, context->Vector(count), &shape));
  return shape;
}

}  // namespace carls
