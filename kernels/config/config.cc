#include "kernels/config/config.h"

#include "absl/strings/str_cat.h"
#include "kernels/config/proto.h"
#include "kernels/table/status.h"

namespace carls {
namespace {

absl::Status UnknownChoice(absl::string_view field, absl::string_view value) {
  return absl::InvalidArgumentError(absl::StrCat(
      field, " is ", value, ", which is none of the choices in its proto."));
}

absl::StatusOr<Initializer> ReadInitializer(const Proto& proto) {
  Initializer initializer;
  if (proto.Has("default_embedding")) {
    initializer.values = proto.Child("default_embedding").Floats("value");
    if (initializer.values.empty()) {
      return absl::InvalidArgumentError(
          "The constant initializer has 0 values, but needs one for each "
          "column.");
    }
  } else if (proto.Has("random_uniform_initializer")) {
    const Proto uniform = proto.Child("random_uniform_initializer");
    initializer.kind = Initializer::Kind::kUniform;
    initializer.low = uniform.Float("low");
    initializer.high = uniform.Float("high");
  } else if (proto.Has("random_normal_initializer")) {
    const Proto normal = proto.Child("random_normal_initializer");
    initializer.kind = Initializer::Kind::kNormal;
    initializer.mean = normal.Float("mean");
    initializer.stddev = normal.Float("stddev");
  } else if (!proto.Has("zero_initializer")) {
    return UnknownChoice("initializer", "unset");
  }
  return initializer;
}

absl::StatusOr<Optimizer> ReadOptimizer(const Proto& proto) {
  Optimizer optimizer;
  optimizer.learning_rate = proto.Float("learning_rate");
  optimizer.weight_decay = proto.Float("weight_decay");
  if (proto.Has("clip_norm")) optimizer.clip_norm = proto.Float("clip_norm");
  if (const bool rowwise = proto.Has("rowwise_adagrad");
      rowwise || proto.Has("adagrad")) {
    const Proto adagrad = proto.Child(rowwise ? "rowwise_adagrad" : "adagrad");
    optimizer.rule =
        rowwise ? Optimizer::Rule::kRowwiseAdagrad : Optimizer::Rule::kAdagrad;
    optimizer.initial_accumulator = adagrad.Float("init_accumulator_value");
    optimizer.epsilon = adagrad.Float("epsilon");
  } else if (proto.Has("adam")) {
    const Proto adam = proto.Child("adam");
    optimizer.rule = Optimizer::Rule::kAdam;
    optimizer.beta_1 = adam.Float("beta_1");
    optimizer.beta_2 = adam.Float("beta_2");
    optimizer.epsilon = adam.Float("epsilon");
  } else if (!proto.Has("sgd")) {
    return UnknownChoice("optimizer", "unset");
  }
  return optimizer;
}

absl::StatusOr<TableOptions> ReadTableOptions(const Proto& proto) {
  TableOptions options;
  options.dim = proto.Int("embedding_dimension");
  options.seed = proto.Int("seed");
  if (proto.Has("min_count")) options.min_count = proto.Int("min_count");
  if (proto.Has("max_size")) options.max_size = proto.Int("max_size");
  const std::string key_type = proto.EnumName("key_type");
  if (key_type == "INT64") {
    options.key_type = KeyType::kInt64;
    options.padding_key = Int64Key(proto.Int("int64_padding_key"));
  } else if (key_type == "STRING") {
    options.padding_key = proto.Bytes("string_padding_key");
  } else {
    return UnknownChoice("key_type", key_type);
  }
  CARLS_ASSIGN_OR_RETURN(
      options.initializer,
      ReadInitializer(
          proto.Child("knowledge_bank_config").Child("initializer")));
  CARLS_ASSIGN_OR_RETURN(options.optimizer,
                         ReadOptimizer(proto.Child("gradient_descent_config")));
  return options;
}

template <class T>
absl::StatusOr<T> ParseAndCheck(const char* type, absl::string_view bytes,
                                absl::StatusOr<T> read(const Proto&)) {
  CARLS_ASSIGN_OR_RETURN(const Proto proto,
                         Proto::Parse(type, absl::Cord(bytes)));
  CARLS_ASSIGN_OR_RETURN(T value, read(proto));
  CARLS_RETURN_IF_ERROR(Check(value));
  return value;
}

}  // namespace

absl::StatusOr<TableOptions> ParseTableOptions(absl::string_view bytes) {
  CARLS_ASSIGN_OR_RETURN(
      TableOptions options,
      ParseAndCheck("carls.DynamicEmbeddingConfig", bytes, ReadTableOptions));
  options.config = bytes;
  return options;
}

absl::StatusOr<Initializer> ParseInitializer(absl::string_view bytes) {
  return ParseAndCheck("carls.EmbeddingInitializer", bytes, ReadInitializer);
}

absl::StatusOr<Optimizer> ParseOptimizer(absl::string_view bytes) {
  return ParseAndCheck("carls.GradientDescentConfig", bytes, ReadOptimizer);
}

absl::StatusOr<Sampler> ParseSampler(absl::string_view bytes) {
  return ParseAndCheck("carls.candidate_sampling.NegativeSamplerConfig", bytes,
                       ReadSampler);
}

absl::StatusOr<Sampler> ReadSampler(const Proto& proto) {
  Sampler sampler;
  sampler.power = proto.Float("power");
  sampler.shared = proto.Bool("shared");
  sampler.unique = proto.Bool("unique");
  const std::string name = proto.EnumName("sampler");
  if (name == "LOG_UNIFORM") {
    sampler.distribution = Sampler::Distribution::kLogUniform;
  } else if (name == "FREQUENCY") {
    sampler.distribution = Sampler::Distribution::kFrequency;
  } else if (name != "UNIFORM") {
    return UnknownChoice("sampler", name);
  }
  CARLS_RETURN_IF_ERROR(Check(sampler));
  return sampler;
}

void WriteSampler(const Sampler& sampler, Proto proto) {
  constexpr const char* kNames[] = {"UNIFORM", "LOG_UNIFORM", "FREQUENCY"};
  proto.SetEnum("sampler", kNames[static_cast<int>(sampler.distribution)])
      .SetFloat("power", sampler.power)
      .SetBool("shared", sampler.shared)
      .SetBool("unique", sampler.unique);
}

}  // namespace carls
