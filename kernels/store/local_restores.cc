// LocalStore's restores.

#include "kernels/store/local_store.h"

#include <cmath>
#include <memory>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/limits.h"
#include "kernels/base/status.h"
#include "kernels/format/table_reader.h"
#include "kernels/writes/overwrite.h"

namespace carls {

void LocalStore::TakeProgress(const Progress& saved, bool optimizer_state) {
  admissions_ = saved.admissions;
  evictions_ = saved.evictions;
  options_.seed = saved.seed;
  training_draws_ = saved.training_draws;
  inference_draws_ = saved.inference_draws;
  clock_ = saved.clock;
  cosine_ = saved.cosine;
  step_ = optimizer_state ? saved.step : 0;
  options_.optimizer.learning_rate =
      optimizer_state ? saved.learning_rate : given_.optimizer.learning_rate;
}

void LocalStore::MarkLoaded(const LoadedTable& loaded, RowId size) {
  // A table of a smaller max_size has not kept that state.
  if (loaded.mark != 0 && rows_->size() == size)
    lineage_.Mark(loaded.mark, loaded.base ? loaded.base->mark : 0, size);
}

absl::Status LocalStore::Replace(LoadedTable& loaded, bool optimizer_state) {
  share_.set_other_bytes(loaded.sketch ? loaded.sketch->bytes() : 0);
  const absl::Status prepared = observers_.Prepare(*loaded.rows);
  share_.set_other_bytes(SketchBytes());
  CARLS_RETURN_IF_ERROR(prepared);
  rows_.swap(loaded.rows);
  sketch_.swap(loaded.sketch);
  magnitudes_ = loaded.magnitudes;
  TakeProgress(loaded.progress, optimizer_state);
  const RowId size = rows_->size();
  ChangeSet changes;
  changes.replaced = true;
  changes.used = loaded.order;
  Commit(changes);
  MarkLoaded(loaded, size);
  return absl::OkStatus();
}

absl::Status LocalStore::Patch(const ByteSource& source, LoadedTable& loaded,
                               bool optimizer_state, const Threads& threads) {
  Rows& changed = *loaded.rows;
  const RowId size = loaded.base->rows_after;
  const auto plan = PlanOverwrite(*rows_, changed, loaded.places, size,
                                  loaded.order, threads);
  if (!plan) return source.Damaged("its changes do not fit the version before");
  CARLS_RETURN_IF_ERROR(
      share_.Resize(rows_->bytes() + Rows::BytesFor(size, given_.RowBytes()) -
                    Rows::BytesFor(rows_->size(), given_.RowBytes())));
  ChangeSet changes;
  {
    // Observers learn of whatever was done, even if memory runs out.
    const absl::Cleanup commit = [&] { Commit(changes); };
    changes.rewritten.reserve(1);
    recency_.Reserve(size);
    if (sketch_) sketch_->Open(loaded.sketch_lines);
    rows_->Overwrite(changed, loaded.places, size);
    changes.rewritten.push_back(changes.recounted = loaded.places);
    changes.moved = plan->moved;
    changes.entered = plan->entered;
    if (sketch_)
      sketch_->Copy(*loaded.sketch, changes.sketched = loaded.sketch_lines,
                    loaded.sketch_is_folded);
    magnitudes_.Cover(loaded.magnitudes);
    TakeProgress(loaded.progress, optimizer_state);
    for (RowId row = 0; !changed.tags().empty() && row < changed.size();
         ++row) {
      for (const TagIndex::Link& link : changed.tags().LinksOf(row))
        rows_->tags().Add(loaded.places[row], changed.tags().name(link.tag));
    }
  }
  MarkLoaded(loaded, size);
  return absl::OkStatus();
}

absl::Status LocalStore::Advance(const calls::Restore& call,
                                 std::vector<LoadedTable>& changes,
                                 const Threads& threads) {
  call.when_read();
  absl::MutexLock lock(mutex_);
  const int64_t base = changes[0].base->mark;
  const Lineage::Changes* since = base == 0 ? nullptr : lineage_.Since(base);
  if (since == nullptr || !since->rows.empty() ||
      !since->sketch_lines.empty() || since->size != rows_->size())
    return NotAtBase(call.source);
  CARLS_RETURN_IF_ERROR(call.at_instant());
  for (LoadedTable& loaded : changes)
    CARLS_RETURN_IF_ERROR(
        Patch(call.source, loaded, call.optimizer_state, threads));
  return absl::OkStatus();
}

absl::Status LocalStore::Replay(const ByteSource& source,
                                const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(LoadedTable loaded,
                         ReadTable(source, given_, true, threads));
  loaded.mark = 0;
  absl::MutexLock lock(mutex_);
  return loaded.base ? Patch(source, loaded, true, threads)
                     : Replace(loaded, true);
}

absl::Status LocalStore::ReplayStep(const ByteSource& source,
                                    const FileHeader& header, calls::Apply step,
                                    const Threads& threads) {
  auto gradients = UnpackGradients(header.client.waiting, given_, threads);
  if (!gradients.ok() || !header.base || !std::isfinite(step.scale))
    return source.Damaged("its step is impossible");
  // They hold no key that had been removed.
  for (Gradient& gradient : *gradients)
    gradient.origin.last_removal = INT64_MAX;
  step.gradients = absl::MakeSpan(*gradients);
  CARLS_RETURN_IF_ERROR(Do(step, threads));
  absl::MutexLock lock(mutex_);
  if (rows_->size() != header.base->rows_after)
    return source.Damaged("its step does not fit the table");
  TakeProgress(header.progress, true);
  return absl::OkStatus();
}

absl::Status LocalStore::Do(const calls::Restore& call,
                            const Threads& threads) {
  const auto& [source, optimizer_state, links, when_read, at_instant] = call;
  if (links.empty()) {
    CARLS_ASSIGN_OR_RETURN(LoadedTable loaded,
                           ReadTable(source, given_, optimizer_state, threads));
    if (loaded.base) return NotAtBase(source);
    loaded.mark = 0;
    absl::MutexLock lock(mutex_);  // The old rows are freed once it is.
    return Replace(loaded, optimizer_state);
  }

  // The links are joined in another store, so that a bad one changes nothing.
  TableOptions options = given_;
  options.shard = {};
  if (options.max_size) options.max_size = kMaxRows;
  LocalStore joined(options);
  std::vector<LoadedTable> changes;
  uint64_t offset = 0;
  int64_t mark = 0;
  for (const auto& [name, size] : links) {
    if (size > source.size() - offset) return source.Damaged("it is cut short");
    const bool first = &name == &links[0].name;
    const auto link =
        SliceOf(source, std::exchange(offset, offset + size), size, name);
    CARLS_ASSIGN_OR_RETURN(LoadedTable loaded,
                           ReadTable(*link, options, optimizer_state, threads));
    if (!first && (!loaded.base || loaded.base->mark != mark))
      return link->Damaged("it does not follow the version before");
    mark = loaded.mark;
    if (first ? loaded.base.has_value() : !changes.empty()) {
      changes.push_back(std::move(loaded));
      continue;
    }
    loaded.mark = 0;
    absl::MutexLock lock(joined.mutex_);
    CARLS_RETURN_IF_ERROR(
        first ? joined.Replace(loaded, optimizer_state)
              : joined.Patch(*link, loaded, optimizer_state, threads));
  }
  if (!changes.empty()) return Advance(call, changes, threads);
  LoadedTable all = {joined.ProgressNow(), nullptr, std::move(joined.sketch_),
                     joined.magnitudes_,
                     joined.recency_.Order(joined.rows_->size())()};
  all.rows = std::move(joined.rows_);
  all.rows->set_max_size(given_.max_size);
  all.mark = mark;
  when_read();
  absl::MutexLock lock(mutex_);
  CARLS_RETURN_IF_ERROR(at_instant());
  return Replace(all, optimizer_state);
}

}  // namespace carls
