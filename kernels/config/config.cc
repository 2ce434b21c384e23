#include "kernels/config/config.h"

#include "absl/algorithm/container.h"
#include "kernels/config/proto.h"

namespace carls {
namespace {

[[noreturn]] void RefuseChoice(absl::string_view field,
                               const absl::AlphaNum& value) {
  Refuse(field, " is ", value, ", which is none of the choices in its proto.");
}

// By Sampler::Distribution.
constexpr int64_t kDistributions[] = {pb::NegativeSamplerConfig::UNIFORM,
                                      pb::NegativeSamplerConfig::LOG_UNIFORM,
                                      pb::NegativeSamplerConfig::FREQUENCY};

Initializer ReadInitializer(const pb::EmbeddingInitializer& proto) {
  Initializer initializer;
  if (proto.default_embedding) {
    initializer.values = proto.default_embedding->value;
    if (initializer.values.empty()) {
      Refuse(
          "The constant initializer has 0 values, but needs one for each "
          "column.");
    }
  } else if (const auto& uniform = proto.random_uniform_initializer) {
    initializer.kind = Initializer::Kind::kUniform;
    initializer.low = uniform->low;
    initializer.high = uniform->high;
  } else if (const auto& normal = proto.random_normal_initializer) {
    initializer.kind = Initializer::Kind::kNormal;
    initializer.mean = normal->mean;
    initializer.stddev = normal->stddev;
  } else if (!proto.zero_initializer) {
    RefuseChoice("initializer", "unset");
  }
  return initializer;
}

Optimizer ReadOptimizer(const pb::GradientDescentConfig& proto) {
  Optimizer optimizer;
  optimizer.learning_rate = proto.learning_rate;
  optimizer.weight_decay = proto.weight_decay.value_or(0);
  optimizer.clip_norm = proto.clip_norm;
  if (const auto& adagrad =
          proto.adagrad ? proto.adagrad : proto.rowwise_adagrad) {
    optimizer.rule = proto.adagrad ? Optimizer::Rule::kAdagrad
                                   : Optimizer::Rule::kRowwiseAdagrad;
    optimizer.initial_accumulator = adagrad->init_accumulator_value;
    optimizer.epsilon = adagrad->epsilon.value_or(0);
  } else if (proto.adam) {
    optimizer.rule = Optimizer::Rule::kAdam;
    optimizer.beta_1 = proto.adam->beta_1.value_or(0);
    optimizer.beta_2 = proto.adam->beta_2.value_or(0);
    optimizer.epsilon = proto.adam->epsilon.value_or(0);
  } else if (const auto& ftrl = proto.ftrl) {
    optimizer.rule = Optimizer::Rule::kFtrl;
    optimizer.initial_accumulator = ftrl->initial_accumulator_value.value_or(0);
    optimizer.ftrl = {ftrl->learning_rate_power.value_or(0),
                      ftrl->l1_regularization_strength.value_or(0),
                      ftrl->l2_regularization_strength.value_or(0),
                      ftrl->l2_shrinkage_regularization_strength.value_or(0),
                      ftrl->beta.value_or(0)};
  } else if (!proto.sgd) {
    RefuseChoice("optimizer", "unset");
  }
  return optimizer;
}

TableOptions ReadTableOptions(const pb::DynamicEmbeddingConfig& proto) {
  TableOptions options;
  options.dim = proto.embedding_dimension;
  options.seed = proto.seed.value_or(0);
  options.min_count = proto.min_count.value_or(1);
  options.max_size = proto.max_size;
  options.bias = proto.bias;
  options.sketch_bytes = proto.sketch_bytes.value_or(kDefaultSketchBytes);
  if (proto.value_type < proto.FLOAT32 || proto.value_type > proto.BFLOAT16)
    RefuseChoice("value_type", proto.value_type);
  options.value_type = static_cast<ValueType>(proto.value_type);
  if (proto.key_type == proto.INT64) {
    options.key_type = KeyType::kInt64;
    options.padding_key = Int64Key(proto.int64_padding_key.value_or(0));
  } else if (proto.key_type.value_or(proto.STRING) == proto.STRING) {
    options.padding_key = proto.string_padding_key.value_or("");
  } else {
    RefuseChoice("key_type", *proto.key_type);
  }
  options.initializer =
      ReadInitializer(proto.knowledge_bank_config.initializer);
  options.optimizer = ReadOptimizer(proto.gradient_descent_config);
  return options;
}

template <class T, class Message>
T ParseAndCheck(absl::string_view bytes, T read(const Message&)) {
  T value = read(Parse<Message>(absl::Cord(bytes)));
  Check(value);
  return value;
}

// Protobuf parses a string only if it is UTF-8.
bool IsName(absl::string_view name) {
  pb::Header header;
  header.table = name;
  return !name.empty() &&
         Succeeds([&] { Parse<pb::Header>(Serialize(header)); });
}

}  // namespace

TableOptions ParseTableOptions(absl::string_view bytes) {
  TableOptions options = ParseAndCheck(bytes, ReadTableOptions);
  options.config = bytes;
  return options;
}

Initializer ParseInitializer(absl::string_view bytes) {
  return ParseAndCheck(bytes, ReadInitializer);
}

Optimizer ParseOptimizer(absl::string_view bytes) {
  return ParseAndCheck(bytes, ReadOptimizer);
}

Sampler ParseSampler(absl::string_view bytes) {
  return ParseAndCheck(bytes, ReadSampler);
}

Sampler ReadSampler(const pb::NegativeSamplerConfig& proto) {
  const auto found = absl::c_find(kDistributions, proto.sampler);
  if (found == std::end(kDistributions))
    RefuseChoice("sampler", proto.sampler == proto.UNKNOWN
                                ? "UNKNOWN"
                                : absl::StrCat(proto.sampler));
  const Sampler sampler = {
      static_cast<Sampler::Distribution>(found - kDistributions),
      proto.power.value_or(0), proto.shared.value_or(false), proto.unique};
  Check(sampler);
  return sampler;
}

pb::NegativeSamplerConfig WriteSampler(const Sampler& sampler) {
  pb::NegativeSamplerConfig proto;
  proto.sampler = kDistributions[static_cast<int>(sampler.distribution)];
  proto.power = sampler.power;
  proto.shared = sampler.shared;
  proto.unique = sampler.unique;
  return proto;
}

TableOptions SavedOptions(const ByteSource& source, const FileHeader& header) {
  if (!IsName(header.name)) source.Reject("its name is impossible");
  TableOptions options;
  try {
    options = ParseTableOptions(header.config);
  } catch (const Failure& failure) {
    source.Reject("its config is impossible (", failure.message(), ")");
  }
  // Servers before version 5 kept a client's value type, but did not use it.
  if (!Succeeds([&] { CheckFit(source, header, options, true); }) ||
      (header.version >= 5 && header.value_type != options.value_type))
    source.Reject("its config does not describe its rows");
  options.name = header.name;
  return options;
}

TableOptions ServingOptions(const TableOptions& trained) {
  auto config = Parse<pb::DynamicEmbeddingConfig>(absl::Cord(trained.config));
  // In the config too, so that a save of this table describes its rows.
  config.gradient_descent_config = {};
  config.gradient_descent_config.learning_rate =
      trained.optimizer.learning_rate;
  config.gradient_descent_config.sgd.emplace();
  TableOptions options = ParseTableOptions(std::string(Serialize(config)));
  options.name = trained.name;
  options.min_count = 1;
  options.max_size = std::nullopt;
  options.skips_saved_state = true;
  return options;
}

}  // namespace carls
