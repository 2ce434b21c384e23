// LocalStore's saves.

#include "kernels/store/local_store.h"

#include "kernels/format/table_writer.h"

namespace carls {
namespace {

// What a save holds of `client`: nothing for the keys that were removed.
ClientState WithoutRemoved(const ClientState& client,
                           const RemovalLog& removals, const Rows& rows,
                           const TableOptions& options,
                           const Threads& threads) {
  const std::vector<int64_t>& stamps = client.last_removals;
  if (stamps.empty() ||
      *std::min_element(stamps.begin(), stamps.end()) >= removals.last_stamp())
    return client;
  std::vector<Gradient> gradients =
      UnpackGradients(client.waiting, options, threads);
  CheckRange("The number of last_removals", stamps.size(), gradients.size(),
             gradients.size());
  for (size_t i = 0; i < stamps.size(); ++i)
    gradients[i].origin.last_removal = stamps[i];
  removals.DropRemoved(absl::MakeSpan(gradients), rows);
  return ClientState{client.auto_apply, PackGradients(gradients)};
}

// Narrows `contents` to these changes, unless a whole save is better.
void ChooseChanges(const Lineage::Changes& changes, const LiveRows& rows,
                   const calls::Succession& succession,
                   SaveContents& contents) {
  FileHeader& header = contents.header;
  std::vector<RowId> places = changes.rows.List(rows->size());
  const auto noted = std::stable_partition(
      places.begin(), places.end(),
      [&](RowId row) { return changes.rewritten.Has(row); });
  const std::vector<RowId> lines =
      changes.sketch_lines.List(rows->sketch().line_count());
  // About the bytes of each, which errs towards a whole save.
  const double row_bytes = 16 + header.RowBytes();
  double bytes = 256 + header.config.size() + 68.0 * lines.size();
  for (auto row = places.begin(); row != noted; ++row)
    bytes += row_bytes + 8 + rows->key(*row).size();
  bytes += sizeof(NotedRow) * (places.end() - noted);
  if (succession.spent + bytes >= row_bytes * rows->size()) return;
  header.rows = noted - places.begin();
  header.base = {succession.since, rows->size(), places.end() - noted};
  contents.places = std::move(places);
  contents.order = rows.recency().LatestAmong(changes.rows);
  contents.sketch = rows->sketch().Pack(lines);
}

}  // namespace

FileHeader LocalStore::HeaderFor(RowId rows,
                                 const calls::Succession& succession) const {
  FileHeader header = {rows,
                       options_.dim,
                       options_.key_type,
                       succession.optimizer_state ? options_.optimizer.rule
                                                  : Optimizer::Rule::kSgd,
                       progress_,
                       options_.name,
                       options_.config};
  header.progress.training_draws = training_draws_;
  header.progress.inference_draws = inference_draws_;
  header.mark = succession.mark;
  header.value_type = options_.value_type;
  header.bias = options_.bias;
  header.sketch_size = options_.sketch_bytes;
  return header;
}

void LocalStore::Save(const calls::Save& call, std::optional<int64_t> base,
                      const Threads& threads) {
  const calls::Succession& succession = call.succession;
  std::optional<SharedLock> lock(std::in_place, mutex_);
  mutex_.AssertReaderHeld();
  Instant now(rows_, mutex_, succession.optimizer_state);
  SaveContents contents = {HeaderFor(now.size(), succession)};
  contents.header.client =
      WithoutRemoved(call.client, removals_, *rows_, options_, threads);
  contents.has_tags = !rows_->tags().empty();
  {
    absl::MutexLock lineage(lineage_mutex_);
    if (const auto* changes = base ? lineage_.Since(*base) : nullptr)
      ChooseChanges(*changes, rows_, succession, contents);
    if (succession.remember && succession.mark != 0)
      lineage_.Mark(succession.mark, succession.since, *rows_);
  }
  const bool whole = !contents.header.base;
  const auto order = whole ? rows_.recency().Order(now.size()) : nullptr;
  if (whole) contents.sketch = rows_->sketch().Pack();
  call.at_instant();
  lock.reset();
  if (whole) contents.order = order();
  WriteTable(std::move(contents), now, call.sink, threads);
}

void LocalStore::Do(const calls::Save& call, const Threads& threads) {
  const int64_t since = call.succession.since;
  Save(call, since != 0 ? std::optional(since) : std::nullopt, threads);
}

void LocalStore::Log(int64_t mark, int64_t since, const calls::Apply* step,
                     ByteSink sink) {
  calls::Save save = {{}, sink, {mark, since}};
  save.succession.remember = false;
  if (!step) Save(save, Lineage::kLogged, {});
  absl::ReaderMutexLock lock(mutex_);
  if (step) {
    FileHeader header = HeaderFor(0, save.succession);
    header.base = {since, rows_->size()};
    header.client.waiting = PackGradients(step->gradients);
    RecordWriter writer(sink, {});
    WriteHeader(std::move(header), writer);
  }
  absl::MutexLock lineage(lineage_mutex_);
  lineage_.Mark(Lineage::kLogged, Lineage::kLogged, *rows_);
}

}  // namespace carls
