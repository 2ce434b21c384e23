#pragma once

#include <atomic>

#include "absl/synchronization/mutex.h"
#include "kernels/format/table_reader.h"
#include "kernels/index/search_index.h"
#include "kernels/model/packed_arrays.h"
#include "kernels/rows/lineage.h"
#include "kernels/rows/live_rows.h"
#include "kernels/rows/removal_log.h"
#include "kernels/sampling/sampler.h"
#include "kernels/search/search.h"
#include "kernels/simd/activations.h"
#include "kernels/store/store.h"

namespace carls {

// A store in this process. Readers share one lock; a writer has it
// alone and uses all threads inside it. A long reader takes an Instant, and
// then holds the lock only for moments.
class LocalStore final : public Store {
 public:
  explicit LocalStore(TableOptions options,
                      std::shared_ptr<Budget> budget = nullptr);

  int64_t LastRemoval() const override { return removals_.last_stamp(); }
  // No save holds it, so a server keeps it beside them.
  RemovalLog& removals() { return removals_; }

  int64_t turned_away() const { return turned_away_; }
  const Misses& misses() const ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return rows_.misses();
  }
  bool serves_dot() const { return index_.serves_dot(); }
  // Rows times dim.
  size_t value_count() const {
    absl::ReaderMutexLock lock(mutex_);
    return rows_->size() * dim_;
  }

  // A server's log. Log writes an entry with the mark `mark`, that follows the
  // one with `since`: what has changed since the last Log or Replay, or else
  // all. If that is just a `step`, it writes the gradients, which are smaller
  // than their rows. No write may run beside it.
  void Log(int64_t mark, int64_t since, const calls::Apply* step,
           ByteSink sink);
  // Takes such an entry, with its `step` less the gradients, or a checkpoint.
  // The caller has checked the marks.
  void Replay(const ByteSource& source, const calls::Apply* step,
              const Threads& threads);

  // These four are a replica's, which must have had no other write. Merge
  // takes the changes that Read gave, of one of the shards that it was joined
  // from.
  LoadedTable Read(const ByteSource& source, const Threads& threads) const {
    return ReadTable(source, options_, false, threads);
  }
  void Merge(const ByteSource& source, LoadedTable& changes, Shard shard,
             const Threads& threads);
  // ResourceExhausted if the keys of so many rows would not fit.
  void CheckRoomFor(int64_t rows) const;
  // Until the next call, each row also has the tags of its key in `other`,
  // which must never change. No save holds those.
  void BorrowTags(const LocalStore& other);

  // These two are a shard's parts of a draw and of ExactLoss.
  void DrawWithTimes(const DrawRequest& request, const Positives& positives,
                     AllocateMemo allocate, const Threads& threads);
  std::vector<simd::ExpSum> SumOverOthers(Batch batch, const Threads& threads);

 private:
  void Dispatch(calls::Any call, const Threads& threads) override;
  // In local_reads.cc.
  void Do(calls::Describe& call, const Threads& threads);
  void Do(const calls::Lookup& call, const Threads& threads);
  void Do(const calls::Counts& call, const Threads& threads);
  void Do(const calls::Slots& call, const Threads& threads);
  void Do(calls::Export& call, const Threads& threads);
  // In local_pools.cc.
  void Do(calls::Pool& call, const Threads& threads);
  void Do(const calls::BagDots& call, const Threads& threads);
  // In local_searches.cc.
  void Do(const calls::Search& call, const Threads& threads);
  void Do(const calls::Score& call, const Threads& threads);
  void Do(const calls::MostCommon& call, const Threads& threads);
  void Do(const calls::BuildIndex& call, const Threads& threads);
  // In local_tags.cc.
  void Do(calls::ListTags& call, const Threads& threads);
  void Do(calls::Tag& call, const Threads& threads);
  void Do(const calls::Untag& call, const Threads& threads);
  // In local_writes.cc.
  void Do(const calls::Add& call, const Threads& threads);
  void Do(const calls::Remove& call, const Threads& threads);
  void Do(const calls::Assign& call, const Threads& threads);
  // In local_steps.cc.
  void Do(const calls::Apply& call, const Threads& threads);
  void Do(const calls::SetLearningRate& call, const Threads& threads);
  // In local_draws.cc.
  void Do(calls::Weigh& call, const Threads& threads);
  void Do(calls::DrawSample& call, const Threads& threads);
  void Do(const calls::PerExampleLoss& call, const Threads& threads);
  void Do(const calls::ExactLoss& call, const Threads& threads);
  void Do(calls::CopyRows& call, const Threads& threads);
  // In local_writes.cc too.
  void Do(const calls::LastSeen& call, const Threads& threads);
  void Do(const calls::SetClock& call, const Threads& threads);
  void Do(calls::Prune& call, const Threads& threads);
  void Do(const calls::ScaleCounts& call, const Threads& threads);
  // In local_saves.cc.
  void Do(const calls::Save& call, const Threads& threads);
  // In local_restores.cc.
  void Do(const calls::Restore& call, const Threads& threads);

  // Dispatch calls them for a table on disk. The first
  // reads the rows that a call will need, without the lock.
  void BeforeCall(calls::Any call, const Threads& threads);
  void AfterCall(bool has_written);

  // A search takes the lock for itself.
  Searched AsSearched() ABSL_NO_THREAD_SAFETY_ANALYSIS;

  // The rows are distinct, and fall.
  void RemoveRows(Keys keys, absl::Span<RemovedRow> removed)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // That of a save of `rows` rows, less what only some saves have.
  FileHeader HeaderFor(RowId rows, const calls::Succession& succession) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Saves the changes since the mark `base`, unless a whole save is better.
  void Save(const calls::Save& call, std::optional<int64_t> base,
            const Threads& threads);

  void MergeShard(const ByteSource& source, LoadedTable& changes, Shard shard,
                  const Threads& threads) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void TakeProgress(const Progress& saved, bool optimizer_state);
  // Takes a whole table or changes, and leaves in `loaded` what is to be freed.
  // With a mark, the table can later be saved as changes to that state.
  void Adopt(const ByteSource& source, LoadedTable& loaded,
             bool optimizer_state, const Threads& threads)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Patch(const ByteSource& source, LoadedTable& loaded,
             bool optimizer_state, const Threads& threads)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Distribution DistributionOf(const Sampler& sampler)
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // With `peek`, the next call gives the same.
  Random NextRandom(bool inference, bool peek = false)
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  // As given. The seed and the learning rate of now are in `progress_`.
  const TableOptions options_;
  const size_t dim_ = options_.dim, width_ = options_.width();
  RemovalLog removals_;
  std::atomic<int64_t> turned_away_ = 0;  // It is not saved.
  // Readers count these, so `progress_` does not.
  std::atomic<uint64_t> training_draws_ = 0, inference_draws_ = 0;

  absl::Mutex own_mutex_;
  // Guards all that follows.
  absl::Mutex& mutex_ = options_.backing ? options_.backing->mutex : own_mutex_;
  Progress progress_;
  Magnitudes magnitudes_ = InitialMagnitudes(options_);
  std::shared_ptr<const Rows> outside_tags_;
  // After a MergeShard: the fingerprints of each shard's rows, in its order.
  std::vector<std::vector<uint64_t>> shard_rows_;
  Budget::Share shard_rows_share_{
      options_.disk ? options_.disk->budget() : nullptr, false};
  FrequencyTrees trees_;
  SearchIndex index_;
  Popularity popularity_;
  // Readers take this lock too, to use `lineage_`.
  absl::Mutex lineage_mutex_ ABSL_ACQUIRED_AFTER(mutex_);
  Lineage lineage_;
  LiveRows rows_;
  // It is the last, so that its work ends before anything goes.
  BackgroundJob auditor_;
};

}  // namespace carls
