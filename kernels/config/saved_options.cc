#include "kernels/config/saved_options.h"

#include "kernels/base/status.h"
#include "kernels/config/config.h"
#include "kernels/config/proto.h"

namespace carls {
namespace {

// Protobuf parses a string only if it is UTF-8.
bool IsName(absl::string_view name) {
  pb::Header header;
  header.table = name;
  return !name.empty() && Parse<pb::Header>(Serialize(header)).ok();
}

}  // namespace

absl::StatusOr<TableOptions> SavedOptions(const ByteSource& source,
                                          const FileHeader& header) {
  if (!IsName(header.name)) return source.Damaged("its name is impossible");
  absl::StatusOr<TableOptions> options = ParseTableOptions(header.config);
  if (!options.ok())
    return source.Damaged(absl::StrCat("its config is impossible (",
                                       options.status().message(), ")"));
  // Servers before version 5 kept a client's value type, but did not use it.
  if (!CheckFit(source, header, *options, true).ok() ||
      (header.version >= 5 && header.value_type != options->value_type))
    return source.Damaged("its config does not describe its rows");
  options->name = header.name;
  return options;
}

absl::StatusOr<TableOptions> ServingOptions(const TableOptions& trained) {
  CARLS_ASSIGN_OR_RETURN(auto config, Parse<pb::DynamicEmbeddingConfig>(
                                          absl::Cord(trained.config)));
  // In the config too, so that a save of this table describes its rows.
  config.gradient_descent_config = {};
  config.gradient_descent_config.learning_rate =
      trained.optimizer.learning_rate;
  config.gradient_descent_config.sgd.emplace();
  CARLS_ASSIGN_OR_RETURN(TableOptions options,
                         ParseTableOptions(std::string(Serialize(config))));
  options.name = trained.name;
  options.min_count = 1;
  options.max_size = std::nullopt;
  options.skips_saved_state = true;
  return options;
}

}  // namespace carls
