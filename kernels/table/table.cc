#include "kernels/table/table.h"

#include <utility>

#include "kernels/base/limits.h"
#include "kernels/client/pooling.h"
#include "kernels/config/config.h"
#include "kernels/io/files.h"
#include "kernels/remote/last_steps.h"
#include "kernels/remote/remote_store.h"
#include "kernels/service/transport.h"
#include "kernels/store/combining_store.h"
#include "kernels/store/local_store.h"

namespace carls {
namespace {

// A reader has no steps, and so takes no lock to look for them.
bool AppliesSteps(Table::Role role) {
  return role == Table::Role::kTrainer || role == Table::Role::kWriter;
}

}  // namespace

Table::Table(TableOptions options, Role role, std::unique_ptr<LocalStore> store)
    : role_(role),
      config_(options.config),
      local_(store ? std::move(store) : std::make_unique<LocalStore>(options)),
      store_(local_) {
  if (role == Role::kWriter || role == Role::kReader)
    store_.reset(combining_ = new CombiningStore(*local_, options.dim));
  client_ =
      std::make_shared<Client>(std::move(options), store_, AppliesSteps(role));
}

Table::Table(TableOptions options, Role role, const std::string& address,
             int64_t timeout_ms)
    : role_(role),
      config_(options.config),
      remote_(new RemoteStore(options, address, timeout_ms)),
      store_(remote_),
      client_(std::make_shared<Client>(options, store_, AppliesSteps(role))) {
  if (!is_read_only()) WatchTable(client_, remote_);
}

std::shared_ptr<Table> Table::Replica(const TableOptions& trained,
                                      std::shared_ptr<Disk> disk) {
  TableOptions options = ServingOptions(trained);
  options.disk = std::move(disk);
  auto replica = std::make_shared<Table>(options, Role::kReader);
  replica->config_ = trained.config;
  return replica;
}

Table::~Table() {
  if (remote_ == nullptr) return;
  if (!is_read_only()) RetireTable(client_.get());
  // Closing the connection would wait for threads that a child does not have.
  if (IsForkedFromGrpc()) new std::shared_ptr<Store>(store_);
}

int64_t Table::combined_searches() const {
  return combining_ ? combining_->combined() : 0;
}

void Table::CheckWritable() const {
  if (is_read_only())
    Fail(Code::kFailedPrecondition, "Table \"", options().name,
         "\" is read-only: it shows the rows of ",
         remote_ ? "a server" : "a save",
         ". Copy them into a new Table to "
         "change them.");
}

Stats Table::Describe(const Threads& threads) {
  calls::Describe call;
  Run(call, threads);
  return call.stats;
}

ViewedKeys Table::Lookup(const KeyArray& given, Unknown unknown, bool biased,
                         const Results& results, const Threads& threads) {
  ViewedKeys keys = Arguments(options(), threads).ReadKeys(given, "keys");
  const auto rows = results.Output<float>(
      0, WithAxis(given.result_shape(), options().width(biased)));
  Run(calls::Lookup{keys.span(), unknown, rows, {}, biased}, threads);
  return keys;
}

void Table::Pool(const FeatureArrays& given, Unknown unknown,
                 const Results& results, const Threads& threads) {
  const CheckedFeature checked =
      Arguments(options(), threads).ReadFeature(given);
  const Bags bags = Bags::Of({&checked.feature, 1}, options());
  const size_t dim = options().dim;
  const auto rows = results.Output<float>(0, WithAxis(checked.leading, dim));
  Run(calls::Pool{bags.lists(), bags.weights(), unknown, rows}, threads);
  FinishBags(bags, rows.data(), dim, {{rows.data(), rows.size() / dim, dim}},
             threads);
}

void Table::Counts(const KeyArray& given, const Results& results,
                   const Threads& threads) {
  const auto keys = Arguments(options(), threads).ReadKeys(given, "keys");
  const auto counts = results.Output<int64_t>(0, given.result_shape());
  const auto stored = results.Output<bool>(1, given.result_shape());
  Run(calls::Counts{keys.span(), counts}, threads);
  for (size_t i = 0; i < keys.size(); ++i) {
    stored[i] = counts[i] != calls::Counts::kNoRowCount;
    if (!stored[i]) counts[i] = 0;
  }
}

void Table::MostCommon(int64_t n, const Results& results,
                       const Threads& threads) {
  CheckRange("n", n, 1, kMaxCount);
  Run(calls::MostCommon{static_cast<size_t>(n), results.OutputKeys(0, {n}),
                        results.Output<int64_t>(1, {n})},
      threads);
}

void Table::Search(const SearchArrays& search, const Results& results,
                   const Threads& threads) {
  const Arguments arguments(options(), threads);
  const bool is_draw = search.temperature.has_value();
  const absl::string_view k_name = is_draw ? "n" : "k";
  const Shape leading = arguments.ReadRows(search.inputs, "inputs");
  const int64_t queries = ElementCount(leading);
  CheckRange(k_name, search.k, 1, kMaxCount);
  const CheckedFilters checked =
      arguments.ReadFilters(search.filters, leading, is_draw);
  SearchRequest request = {search.inputs.values, static_cast<size_t>(search.k),
                           search.cosine, checked.filters, search.temperature};
  request.recall = search.recall;
  request.popular = search.popular;
  request.loss_temperature = search.loss_temperature;
  request.reads_own = search.reads_own;
  ViewedKeys own;
  if (search.own) own = arguments.ReadKeys(*search.own, "keys");
  if (search.own || search.reads_own)
    CheckRange("The number of keys", own.size(), queries, queries);
  request.own = own.span();

  CheckMemory((results.KeyBytes() + 4.0) * queries * search.k,
              absl::StrCat("The result for ", k_name, " = ", search.k));
  const Shape shape = WithAxis(leading, search.k);
  if (search.is_shard) request.ranks = results.Output<double>(2, shape);
  if (search.is_shard && is_draw)
    request.log_totals = results.Output<double>(3, leading);
  Run(calls::Search{request, results.OutputKeys(0, shape),
                    results.Output<float>(1, shape)},
      threads);
}

void Table::Score(const Array<float>& inputs, const KeyArray& given,
                  std::optional<bool> cosine, const Results& results,
                  const Threads& threads) {
  const Arguments arguments(options(), threads);
  const CheckedLists keys =
      arguments.ReadLists(given, "keys", arguments.ReadRows(inputs, "inputs"));
  Run(calls::Score{inputs.values, keys.lists(), cosine,
                   results.Output<float>(0, given.result_shape())},
      threads);
}

void Table::Tags(const KeyArray& given, const Results& results,
                 const Threads& threads) {
  const auto keys = Arguments(options(), threads).ReadKeys(given, "keys");
  calls::ListTags listed = {keys.span()};
  Run(listed, threads);
  results.OutputTags(0, listed.tags.keys());
  results.OutputCopy<int64_t>(1, listed.starts);
}

void Table::Export(calls::Export& rows, const Results& results,
                   const Threads& threads) {
  CheckRange("most", rows.most, 0, kMaxCount);
  rows.allocate = [&](int64_t count) {
    float* values =
        results.Output<float>(1, {count, options().width(rows.with_counts)})
            .data();
    rows.keys = results.OutputKeys(0, {count});
    return values;
  };
  Run(rows, threads);
}

void Table::Save(const std::string& path, const Threads& threads) {
  // First, so that an error of the waiting step is not taken for the file's.
  client_->Flush(threads);
  WriteAtomically(path, [&](ByteSink sink) {
    is_read_only() ? store_->Run(calls::Save{{}, sink}, threads)
                   : client_->Save(sink, threads);
  });
}

void Table::Assign(const AssignmentArrays& given, const Threads& threads) {
  const auto checked = Arguments(options(), threads).ReadAssignment(given);
  Run(calls::Assign{checked.assignment}, threads);
}

void Table::Remove(const KeyArray& keys, const Threads& threads) {
  Run(
      calls::Remove{
          Arguments(options(), threads).ReadKeys(keys, "keys").span()},
      threads);
  // What a large call took may be far more than the table that is left.
  if (keys.size > 1 << 18) ReleaseFreedMemory();
}

int64_t Table::Tag(const KeyArray& given, const KeyArray& tags,
                   const Threads& threads) {
  const Arguments arguments(options(), threads);
  const ViewedKeys keys = arguments.ReadKeys(given, "keys");
  const CheckedLists lists = arguments.ReadTags(tags, given.result_shape());
  calls::Tag call = {keys.span(), lists.lists()};
  Run(call, threads);
  return call.skipped;
}

void Table::Untag(const KeyArray& given, const std::optional<KeyArray>& tags,
                  const Threads& threads) {
  const Arguments arguments(options(), threads);
  const ViewedKeys keys = arguments.ReadKeys(given, "keys");
  if (!tags) return Run(calls::Untag{keys.span(), std::nullopt}, threads);
  const CheckedLists lists = arguments.ReadTags(*tags, given.result_shape());
  Run(calls::Untag{keys.span(), lists.lists()}, threads);
}

}  // namespace carls
