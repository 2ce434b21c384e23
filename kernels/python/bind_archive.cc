// What carls_lite/_archive asks of configs, and of the files of versions.

#include "generated/protos.h"
#include "kernels/config/config.h"
#include "kernels/config/proto.h"
#include "kernels/format/table_reader.h"
#include "kernels/io/files.h"
#include "kernels/io/version_files.h"
#include "kernels/python/bridge.h"

namespace carls {
namespace {

// What decides whether a table can hold the rows of another.
py::dict TraitsOf(const std::string& config) {
  constexpr const char* kRules[] = {"sgd", "adagrad", "rowwise_adagrad", "adam",
                                    "ftrl"};
  constexpr const char* kTypes[] = {"float32", "float16", "bfloat16"};
  using py::operator""_a;
  const TableOptions options = ParseTableOptions(config);
  return py::dict(
      "dim"_a = options.dim, "bias"_a = options.bias,
      "key_dtype"_a = options.key_type == KeyType::kInt64 ? "int64" : "string",
      "dtype"_a = kTypes[static_cast<int>(options.value_type)],
      "padding"_a = py::bytes(options.padding_key),
      "optimizer"_a = kRules[static_cast<int>(options.optimizer.rule)]);
}

// The config under which a light table holds what was `saved`.
py::bytes AdoptedConfig(const std::string& own_bytes, const std::string& saved,
                        bool optimizer_state) {
  using Config = pb::DynamicEmbeddingConfig;
  const Config own = Parse<Config>(absl::Cord(own_bytes));
  Config config = Parse<Config>(absl::Cord(saved));
  config.value_type = own.value_type;
  config.string_padding_key = own.string_padding_key;
  config.int64_padding_key = own.int64_padding_key;
  if (!optimizer_state)
    config.gradient_descent_config = own.gradient_descent_config;
  return std::string(Serialize(config));
}

void CheckVersionFile(const std::string& path, int64_t mark, bool verify) {
  RunOrRaise(Work::kLong, [&](const Threads& threads) {
    CheckMark(*OpenFile(path), mark, verify, threads);
  });
}

// Raises if such a table would refuse a key or a value of one of these files.
void CheckRows(const std::string& name, const std::string& config,
               const ShardFiles& paths) {
  const TableOptions options = NamedOptions(name, config);
  for (const std::string& path : paths)
    RunOrRaise(Work::kLong, [&](const Threads& threads) {
      ReadTable(*OpenFile(path), options, false, threads);
    });
}

FileHeader HeaderOf(const std::string& path) {
  return WithoutGil([&] { return ReadHeader(*OpenFile(path)); });
}

// All that a header says of the table after its file, and nothing of the file.
std::string StateAfter(FileHeader header) {
  if (header.base) header.rows = header.base->rows_after;
  header.base.reset();
  header.mark = header.order_bytes = header.sketch_bytes = header.tag_bytes = 0;
  std::string state;
  const auto append = [&](absl::string_view bytes) { state.append(bytes); };
  RecordWriter writer(append, {});
  WriteHeader(header, writer);
  return state;
}

// Whether a file of changes leaves a table as the file before it did.
bool ChangesNothing(const std::string& path, const std::string& path_before) {
  const FileHeader header = HeaderOf(path);
  return header.numbered_rows() == 0 && header.sketch_bytes == 0 &&
         StateAfter(header) == StateAfter(HeaderOf(path_before));
}

// In parts, so that it is never in memory twice.
py::list JoinedShards(const std::string& config,
                      const std::vector<ShardFiles>& shards,
                      bool optimizer_state) {
  constexpr size_t kPartBytes = 32 << 20;
  const TableOptions options = ParseTableOptions(config);
  absl::Cord joined =
      RunAs(Work::kLong, JoinShards, options, shards, optimizer_state);
  py::list parts;
  while (!joined.empty()) {
    const std::string part(joined.Subcord(0, kPartBytes));
    parts.append(py::bytes(part));
    joined.RemovePrefix(part.size());
  }
  return parts;
}

void MergeVersionFiles(const std::string& name, const std::string& config,
                       const ShardFiles& paths, const std::string& path,
                       int64_t mark, bool optimizer_state) {
  RunAs(Work::kLong, MergeFiles, NamedOptions(name, config), paths, path,
        calls::Succession{mark, 0, 0, optimizer_state});
}

// These two take the tuples of carls_lite/_archive/shards.py.
void SaveViews(const std::vector<std::tuple<View&, std::string, int64_t,
                                            int64_t, int64_t, bool>>& given) {
  std::vector<Piece> pieces;
  for (const auto& [view, path, mark, since, spent, state] : given)
    pieces.push_back(
        {&view.table()->client(), path, {mark, since, spent, state}});
  RunAs(Work::kLong, SavePieces, pieces);
}

void RestoreViews(
    const std::vector<std::tuple<View&, ShardFiles, bool>>& given) {
  std::vector<Chain> chains;
  for (const auto& [view, paths, state] : given)
    chains.push_back({&view.table()->client(), paths, state});
  // Once one table has changed, all must, so Ctrl-C does not end it.
  RunAs(Work::kBrief, RestoreChains, chains);
}

void RestoreParts(const View& view, const std::vector<py::bytes>& parts,
                  bool optimizer_state) {
  const auto source =
      OpenParts({parts.begin(), parts.end()},
                absl::StrCat("The shards of \"", view.options().name, "\""));
  RunOrRaise(Work::kLong, [&](const Threads& threads) {
    view.table()->client().Restore(*source, optimizer_state, threads);
  });
}

}  // namespace

void BindArchive(py::module_& module) {
  module.def("traits", TraitsOf);
  module.def("adopted_config", AdoptedConfig);
  module.def("check_file", CheckVersionFile);
  module.def("check_rows", CheckRows);
  module.def("is_whole",
             [](const std::string& path) { return !HeaderOf(path).base; });
  module.def("changes_nothing", ChangesNothing);
  module.def("join_shards", JoinedShards);
  module.def("merge_files", MergeVersionFiles);
  module.def("save_pieces", SaveViews);
  module.def("restore_chains", RestoreViews);
  module.def("restore_parts", RestoreParts);
}

}  // namespace carls
