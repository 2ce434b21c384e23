// LocalStore's saves.

#include "kernels/store/local_store.h"

#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/base/limits.h"
#include "kernels/base/status.h"
#include "kernels/format/file_header.h"
#include "kernels/format/table_writer.h"

namespace carls {

absl::StatusOr<ClientState> LocalStore::WithoutRemoved(
    const ClientState& client, const Threads& threads) const {
  const std::vector<int64_t>& stamps = client.last_removals;
  if (std::all_of(stamps.begin(), stamps.end(),
                  [&](int64_t stamp) { return stamp >= last_removal_; }))
    return client;
  CARLS_ASSIGN_OR_RETURN(std::vector<Gradient> gradients,
                         UnpackGradients(client.waiting, given_, threads));
  CARLS_RETURN_IF_ERROR(CheckRange("The number of last_removals", stamps.size(),
                                   gradients.size(), gradients.size()));
  for (size_t i = 0; i < stamps.size(); ++i)
    gradients[i].origin.last_removal = stamps[i];
  removals_.DropRemoved(absl::MakeSpan(gradients), *rows_);
  return ClientState{client.auto_apply, PackGradients(gradients)};
}

FileHeader LocalStore::HeaderFor(RowId rows,
                                 const calls::Succession& succession) const {
  FileHeader header = {rows,
                       given_.dim,
                       given_.key_type,
                       succession.optimizer_state ? given_.optimizer.rule
                                                  : Optimizer::Rule::kSgd,
                       ProgressNow(),
                       given_.name,
                       given_.config};
  header.mark = succession.mark;
  header.value_type = given_.value_type;
  header.sketch_size = given_.sketch_bytes;
  return header;
}

bool LocalStore::ChooseChanges(int64_t mark,
                               const calls::Succession& succession,
                               SaveContents& contents) {
  const Lineage::Changes* changes = lineage_.Since(mark);
  if (changes == nullptr) return false;
  std::vector<RowId> places = changes->rows.List(rows_->size());
  const std::vector<RowId> lines =
      changes->sketch_lines.List(Sketch::LinesOf(given_));
  // About the bytes of each, which errs towards a whole save.
  const double row_bytes = 16 + contents.header.RowBytes();
  double bytes = 256 + given_.config.size() + 68.0 * lines.size();
  for (RowId row : places) bytes += row_bytes + 8 + rows_->key(row).size();
  if (succession.spent + bytes >= row_bytes * rows_->size()) return false;
  contents.header.rows = places.size();
  contents.header.base = {succession.since, rows_->size()};
  contents.places = std::move(places);
  contents.order = recency_.LatestAmong(changes->rows);
  if (sketch_) contents.sketch = sketch_->Pack(lines);
  return true;
}

absl::Status LocalStore::SaveFor(Keeper keeper, const calls::Save& call,
                                 const Threads& threads) {
  const calls::Succession& succession = call.succession;
  std::optional<SharedLock> lock(std::in_place, mutex_);
  Instant now(rows_, mutex_, succession.optimizer_state);
  SaveContents contents = {HeaderFor(now.size(), succession)};
  CARLS_ASSIGN_OR_RETURN(contents.header.client,
                         WithoutRemoved(call.client, threads));
  contents.has_tags = !rows_->tags().empty();
  bool whole = true;
  {
    absl::MutexLock lineage(lineage_mutex_);
    if (keeper == Keeper::kLog || succession.since != 0)
      whole = !ChooseChanges(
          keeper == Keeper::kLog ? Lineage::kLogged : succession.since,
          succession, contents);
    if (keeper == Keeper::kCaller && succession.mark != 0)
      lineage_.Mark(succession.mark, succession.since, now.size());
  }
  const auto order = whole ? recency_.Order(now.size()) : nullptr;
  if (whole && sketch_) contents.sketch = sketch_->Pack();
  call.at_instant();
  lock.reset();
  if (whole) contents.order = order();
  return WriteTable(std::move(contents), now, call.sink, threads);
}

absl::Status LocalStore::Do(const calls::Save& call, const Threads& threads) {
  return SaveFor(Keeper::kCaller, call, threads);
}

absl::Status LocalStore::SaveUnlogged(const calls::Save& call,
                                      const Threads& threads) {
  return SaveFor(Keeper::kLog, call, threads);
}

absl::Status LocalStore::SaveStep(absl::Span<const Gradient> gradients,
                                  const calls::Save& call) {
  std::optional<SharedLock> lock(std::in_place, mutex_);
  FileHeader header = HeaderFor(0, call.succession);
  header.base = {call.succession.since, rows_->size()};
  lock.reset();
  header.client.waiting = PackGradients(gradients);
  RecordWriter writer(call.sink, {});
  return WriteHeader(header, writer);
}

absl::Status LocalStore::Checkpoint(const calls::Save& call,
                                    const Threads& threads) {
  return SaveFor(Keeper::kCheckpoint, call, threads);
}

void LocalStore::NoteLogged() {
  absl::ReaderMutexLock lock(mutex_);
  absl::MutexLock lineage(lineage_mutex_);
  lineage_.Mark(Lineage::kLogged, Lineage::kLogged, rows_->size());
}

}  // namespace carls
