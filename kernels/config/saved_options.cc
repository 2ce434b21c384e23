#include "kernels/config/saved_options.h"

#include "kernels/config/config.h"
#include "kernels/config/proto.h"

namespace carls {
namespace {

// Protobuf parses a string only if it is UTF-8.
bool IsName(absl::string_view name) {
  pb::Header header;
  header.table = name;
  return !name.empty() &&
         Succeeds([&] { Parse<pb::Header>(Serialize(header)); });
}

}  // namespace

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
