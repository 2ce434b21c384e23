// LocalStore's restores, and the changes that a replica takes.

#include "kernels/store/local_store.h"

#include <exception>

#include "kernels/writes/overwrite.h"

namespace carls {

void ConvertOwnRows(absl::Span<Gradient> gradients, size_t dim, Store& store,
                    const Threads& threads) {
  const size_t at_once = CeilDiv(1 << 20, dim);
  for (Gradient& gradient : gradients) {
    const auto is_old = [](Term term) { return term.vector == Term::kOwnRow; };
    if (std::none_of(gradient.ref_terms.begin(), gradient.ref_terms.end(),
                     is_old))
      continue;
    for (size_t first = 0; first < gradient.refs.size(); first += at_once) {
      const auto terms = gradient.ref_terms.span().subspan(first, at_once);
      const Buffer<float> rows(terms.size() * dim);
      const auto refs = gradient.refs.span().subspan(first, at_once);
      store.Run(calls::Lookup{{}, Unknown::kMean, rows.span(), refs}, threads);
      for (size_t i = 0; i < terms.size(); ++i) {
        if (!is_old(terms[i])) continue;
        terms[i].vector = Term::kOwnDirection;
        terms[i].coefficient *=
            std::sqrt(simd::WideDot(&rows[i * dim], &rows[i * dim], dim));
      }
    }
    gradient.Measure(threads);
  }
}

void LocalStore::TakeProgress(const Progress& saved, bool optimizer_state) {
  progress_ = saved;
  training_draws_ = saved.training_draws;
  inference_draws_ = saved.inference_draws;
  if (optimizer_state) return;
  progress_.step = 0;
  progress_.learning_rate = options_.optimizer.learning_rate;
}

void LocalStore::Adopt(const ByteSource& source, LoadedTable& loaded,
                       bool optimizer_state, const Threads& threads) {
  loaded.claim.reset();
  const RowId size =
      loaded.base ? loaded.base->rows_after : loaded.rows->size();
  if (loaded.base) {
    Patch(source, loaded, optimizer_state, threads);
  } else {
    Edit edit(rows_);
    edit.Prepare(*loaded.rows);
    magnitudes_ = loaded.magnitudes;
    TakeProgress(loaded.progress, optimizer_state);
    edit.changes.used = loaded.order;
    edit.Replace(loaded.rows);
  }
  // A table of a smaller max_size has not kept that state.
  if (loaded.mark != 0 && rows_->size() == size)
    lineage_.Mark(loaded.mark, loaded.base ? loaded.base->mark : 0, *rows_);
}

void LocalStore::Patch(const ByteSource& source, LoadedTable& loaded,
                       bool optimizer_state, const Threads& threads) {
  Rows& changed = *loaded.rows;
  const RowId size = loaded.base->rows_after;
  std::vector<RowId>& places = loaded.places;
  for (const NotedRow& noted : loaded.notes) places.push_back(noted.row);
  const auto plan =
      PlanOverwrite(*rows_, changed, places, size, loaded.order, threads);
  if (!plan) source.Reject("its changes do not fit the version before");
  Edit edit(rows_);
  edit.PrepareSize(size);
  const auto whole = absl::MakeConstSpan(places).first(changed.size());
  edit.changes.rewritten = {whole};
  edit.changes.recounted = places;
  edit.changes.retagged = absl::MakeConstSpan(places).subspan(whole.size());
  edit.changes.moved = plan->moved;
  edit.changes.entered = plan->entered;
  edit.changes.sketched = loaded.sketch_lines;
  std::exception_ptr lost_tags;
  edit.Commit([&](Rows& rows) {
    rows.sketch().Open(loaded.sketch_lines);
    rows.Overwrite(changed, whole, size);
    for (const NotedRow& noted : loaded.notes) {
      rows.set_count(noted.row, noted.count);
      rows.set_last_seen(noted.row, noted.last_seen);
      rows.tags().Clear(noted.row);
    }
    rows.sketch().Copy(changed.sketch(), loaded.sketch_lines,
                       loaded.sketch_is_folded);
    magnitudes_.Cover(loaded.magnitudes);
    TakeProgress(loaded.progress, optimizer_state);
    try {
      for (size_t row = 0; row < places.size(); ++row) {
        for (const TagIndex::Link& link : changed.tags().LinksOf(row))
          rows.tags().Add(places[row], changed.tags().name(link.tag));
      }
    } catch (const std::bad_alloc&) {
      lost_tags = std::current_exception();  // The rest must be committed.
    }
  });
  if (lost_tags) std::rethrow_exception(lost_tags);
}

void LocalStore::Replay(const ByteSource& source, const calls::Apply* step,
                        const Threads& threads) {
  LoadedTable loaded = {};
  if (step) {
    const FileHeader header = ReadHeader(source);
    // They come without a last_removal, and hold no key that had been removed.
    auto gradients = Attempt([&] {
      return UnpackGradients(header.client.waiting, options_, threads);
    });
    if (!gradients || !header.base || !std::isfinite(step->scale))
      source.Reject("its step is impossible");
    calls::Apply whole = *step;
    whole.gradients = absl::MakeSpan(*gradients);
    ConvertOwnRows(whole.gradients, dim_, *this, threads);
    Run(whole, threads);
    loaded.progress = header.progress;
    loaded.base = header.base;
  } else {
    loaded = ReadTable(source, options_, true, threads);
    loaded.mark = 0;
  }
  absl::MutexLock lock(mutex_);
  if (!step) {
    Adopt(source, loaded, true, threads);
  } else if (rows_->size() == loaded.base->rows_after) {
    TakeProgress(loaded.progress, true);
  } else {
    source.Reject("its step does not fit the table");
  }
  lineage_.Mark(Lineage::kLogged, Lineage::kLogged, *rows_);
}

void LocalStore::Do(const calls::Restore& call, const Threads& threads) {
  const auto& [source, optimizer_state, links, when_read, at_instant] = call;
  if (links.empty()) {
    LoadedTable loaded = ReadTable(source, options_, optimizer_state, threads);
    if (loaded.base) FailNotAtBase(source);
    loaded.mark = 0;
    absl::MutexLock lock(mutex_);  // The old rows are freed once it is.
    return Adopt(source, loaded, optimizer_state, threads);
  }

  // A whole table is joined with its changes in another store, so that a bad
  // link changes nothing.
  TableOptions options = options_;
  options.shard = {};
  if (options.max_size) options.max_size = kMaxRows;
  LocalStore joined(options);
  std::vector<LoadedTable> parts;
  uint64_t offset = 0;
  int64_t mark = 0;
  for (const auto& [name, size] : links) {
    if (size > source.size() - offset) source.Reject("it is cut short");
    const bool first = &name == &links[0].name;
    const auto link =
        SliceOf(source, std::exchange(offset, offset + size), size, name);
    LoadedTable loaded = ReadTable(*link, options, optimizer_state, threads);
    if (!first && (!loaded.base || loaded.base->mark != mark))
      link->Reject("it does not follow the version before");
    mark = loaded.mark;
    if (first ? loaded.base.has_value() : !parts.empty()) {
      parts.push_back(std::move(loaded));
      continue;
    }
    loaded.mark = 0;
    absl::MutexLock lock(joined.mutex_);
    joined.Adopt(*link, loaded, optimizer_state, threads);
  }
  if (parts.empty()) {
    LoadedTable& all = parts.emplace_back(LoadedTable{
        joined.progress_, std::make_shared<Rows>(options), joined.magnitudes_,
        joined.rows_.recency().Order(joined.rows_->size())()});
    Edit(joined.rows_).Replace(all.rows);
    all.rows->set_max_size(options_.max_size);
    all.mark = mark;
  }
  when_read();
  absl::MutexLock lock(mutex_);
  if (const auto& base = parts[0].base;
      base && !lineage_.IsAt(base->mark, *rows_))
    FailNotAtBase(source);
  at_instant();
  for (LoadedTable& part : parts) Adopt(source, part, optimizer_state, threads);
}

void LocalStore::BorrowTags(const LocalStore& other) {
  absl::ReleasableMutexLock reading(other.mutex_);
  std::shared_ptr<const Rows> tags = other.rows_;
  reading.Release();
  absl::MutexLock lock(mutex_);  // The old ones are freed once it is.
  outside_tags_.swap(tags);
}

void LocalStore::CheckRoomFor(int64_t rows) const {
  absl::ReaderMutexLock lock(mutex_);
  if (options_.disk && rows > rows_->size())
    Budget::Share(options_.disk->budget())
        .Resize(rows_->bytes(rows) - rows_->bytes());
}

void LocalStore::Merge(const ByteSource& source, LoadedTable& changes,
                       Shard shard, const Threads& threads) {
  absl::ReleasableMutexLock lock(mutex_);
  if (shard.count > 1) {
    MergeShard(source, changes, shard, threads);
  } else if (changes.base && !lineage_.IsAt(changes.base->mark, *rows_)) {
    FailNotAtBase(source);
  } else {
    Adopt(source, changes, false, threads);
  }
  lock.Release();
  if (options_.disk) AfterCall(true);
}

// The changes go by the shard's row numbers, and are made here by keys.
void LocalStore::MergeShard(const ByteSource& source, LoadedTable& loaded,
                            Shard shard, const Threads& threads) {
  Rows& changed = *loaded.rows;
  loaded.claim.reset();
  shard_rows_share_.Resize(sizeof(uint64_t) * rows_->size());
  if (shard_rows_.empty()) {  // A restore keeps the order of each shard's rows.
    shard_rows_.resize(shard.count);
    for (RowId row = 0; row < rows_->size(); ++row) {
      const uint64_t fingerprint = rows_->fingerprint(row);
      shard_rows_[Shard::Of(fingerprint, shard.count)].push_back(fingerprint);
    }
  }
  std::vector<uint64_t>& own = shard_rows_.at(shard.index);
  const size_t before = own.size();
  const size_t size = loaded.base ? loaded.base->rows_after : 0;
  const auto is_outside = [&](size_t place) { return place >= size; };
  if (!loaded.base || size > before + changed.size() ||
      std::any_of(loaded.places.begin(), loaded.places.end(), is_outside))
    source.Reject("its changes do not fit the version before");

  std::vector<RemovedRow> removed;
  const auto vacate = [&](size_t place) {
    if (place >= before || changed.FindFingerprint(own[place]) != kNoRow)
      return;
    const RowId row = rows_->FindFingerprint(std::exchange(own[place], 0));
    if (row != kNoRow) removed.push_back({row});
  };
  std::for_each(loaded.places.begin(), loaded.places.end(), vacate);
  for (size_t place = size; place < before; ++place) vacate(place);
  std::sort(removed.begin(), removed.end(),
            [](RemovedRow a, RemovedRow b) { return a.row > b.row; });
  RemoveRows({}, absl::MakeSpan(removed));
  own.resize(size);

  std::vector<Key> keys;
  for (RowId i = 0; i < changed.size(); ++i) {
    keys.push_back(changed.key(i));
    own[loaded.places[i]] = changed.fingerprint(i);
  }
  Edit edit(rows_);
  const auto whole = edit.FindOrAdd(keys, threads);
  std::vector<RowId> all(whole.begin(), whole.end());
  for (const NotedRow& noted : loaded.notes) {
    all.push_back(is_outside(noted.row)
                      ? kNoRow
                      : rows_->FindFingerprint(own[noted.row]));
    if (all.back() == kNoRow) source.Reject("it names an unknown row");
  }
  edit.changes.rewritten = {whole};
  edit.changes.recounted = edit.changes.retagged = all;
  edit.Commit([&](Rows& rows) {
    for (size_t i = 0; i < all.size(); ++i) {
      const bool is_whole = i < whole.size();
      if (is_whole) rows.storage().Move(changed.storage(), i, all[i]);
      const NotedRow facts =
          is_whole ? NotedRow{0, changed.last_seen(i), changed.count(i)}
                   : loaded.notes[i - whole.size()];
      rows.set_count(all[i], facts.count);
      rows.set_last_seen(all[i], facts.last_seen);
      rows.tags().Clear(all[i]);
      for (const TagIndex::Link& link : changed.tags().LinksOf(i))
        rows.tags().Add(all[i], changed.tags().name(link.tag));
    }
    magnitudes_.Cover(loaded.magnitudes);
    TakeProgress(loaded.progress, false);
  });
}

}  // namespace carls
