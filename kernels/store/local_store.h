#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/memory.h"
#include "kernels/base/random.h"
#include "kernels/base/threads.h"
#include "kernels/format/table_reader.h"
#include "kernels/format/table_writer.h"
#include "kernels/index/search_index.h"
#include "kernels/model/assignment.h"
#include "kernels/model/batch.h"
#include "kernels/model/change_set.h"
#include "kernels/model/draw.h"
#include "kernels/model/gradient.h"
#include "kernels/model/keys.h"
#include "kernels/model/options.h"
#include "kernels/model/packed_arrays.h"
#include "kernels/model/positives.h"
#include "kernels/rows/budget.h"
#include "kernels/rows/growth.h"
#include "kernels/rows/lineage.h"
#include "kernels/rows/observer.h"
#include "kernels/rows/recency.h"
#include "kernels/rows/removal_log.h"
#include "kernels/rows/row_storage.h"
#include "kernels/rows/rows.h"
#include "kernels/rows/sketch.h"
#include "kernels/sampling/frequency_tree.h"
#include "kernels/sampling/sampler.h"
#include "kernels/search/popularity.h"
#include "kernels/simd/activations.h"
#include "kernels/store/calls.h"
#include "kernels/store/store.h"
#include "kernels/writes/admission.h"
#include "kernels/writes/update.h"

namespace carls {

// A store in this process's memory. Readers share one lock; a writer has it
// alone and uses all threads inside it. A long reader takes an Instant, and
// then holds the lock only for moments.
class LocalStore final : public Store {
 public:
  explicit LocalStore(TableOptions options,
                      std::shared_ptr<Budget> budget = nullptr,
                      const RemovalLog::State& removals = {});

  int64_t LastRemoval() const override { return last_removal_; }
  RemovalLog::State RemovalsSince(int64_t stamp) const;

  int64_t turned_away() const { return turned_away_; }
  // Rows times dim.
  size_t value_count() const {
    absl::ReaderMutexLock lock(mutex_);
    return rows_->size() * dim_;
  }

  // These are for a server, which lets no write run beside the first three.
  // Saves the step just taken as its gradients, which are smaller than its
  // rows.
  absl::Status SaveStep(absl::Span<const Gradient> gradients,
                        const calls::Save& call);
  // Saves what has changed since NoteLogged, or else all.
  absl::Status SaveUnlogged(const calls::Save& call, const Threads& threads);
  void NoteLogged();
  // Saves all. The store does not keep the mark.
  absl::Status Checkpoint(const calls::Save& call, const Threads& threads);
  // Restores what one of those wrote. The caller has checked the marks.
  absl::Status Replay(const ByteSource& source, const Threads& threads);
  // `step` lacks its gradients.
  absl::Status ReplayStep(const ByteSource& source, const FileHeader& header,
                          calls::Apply step, const Threads& threads);
  void ReplayRemovals(const RemovalLog::State& later);

  // These two are a shard's parts of a draw and of ExactLoss.
  absl::Status DrawWithTimes(const DrawRequest& request,
                             const Positives& positives, AllocateMemo allocate,
                             const Threads& threads);
  std::vector<simd::ExpSum> SumOverOthers(Batch batch, const Threads& threads);

 private:
  enum class Keeper { kCaller, kLog, kCheckpoint };

  absl::Status Dispatch(calls::Any call, const Threads& threads) override;
  // In local_reads.cc.
  absl::Status Do(calls::Describe& call, const Threads& threads);
  absl::Status Do(const calls::Lookup& call, const Threads& threads);
  absl::Status Do(const calls::Counts& call, const Threads& threads);
  absl::Status Do(const calls::Slots& call, const Threads& threads);
  absl::Status Do(calls::Export& call, const Threads& threads);
  // In local_pools.cc.
  absl::Status Do(calls::Pool& call, const Threads& threads);
  absl::Status Do(const calls::BagDots& call, const Threads& threads);
  // In local_searches.cc.
  absl::Status Do(const calls::Search& call, const Threads& threads);
  absl::Status Do(const calls::Score& call, const Threads& threads);
  absl::Status Do(const calls::MostCommon& call, const Threads& threads);
  absl::Status Do(const calls::BuildIndex& call, const Threads& threads);
  // In local_tags.cc.
  absl::Status Do(calls::ListTags& call, const Threads& threads);
  absl::Status Do(calls::Tag& call, const Threads& threads);
  absl::Status Do(const calls::Untag& call, const Threads& threads);
  // In local_writes.cc.
  absl::Status Do(const calls::Add& call, const Threads& threads);
  absl::Status Do(const calls::Remove& call, const Threads& threads);
  absl::Status Do(const calls::Assign& call, const Threads& threads);
  // In local_steps.cc.
  absl::Status Do(const calls::Apply& call, const Threads& threads);
  absl::Status Do(const calls::SetLearningRate& call, const Threads& threads);
  // In local_draws.cc.
  absl::Status Do(calls::Weigh& call, const Threads& threads);
  absl::Status Do(calls::DrawSample& call, const Threads& threads);
  absl::Status Do(const calls::PerExampleLoss& call, const Threads& threads);
  absl::Status Do(const calls::ExactLoss& call, const Threads& threads);
  absl::Status Do(calls::CopyRows& call, const Threads& threads);
  // In local_times.cc.
  absl::Status Do(const calls::LastSeen& call, const Threads& threads);
  absl::Status Do(const calls::SetClock& call, const Threads& threads);
  absl::Status Do(calls::Prune& call, const Threads& threads);
  absl::Status Do(const calls::ScaleCounts& call, const Threads& threads);
  // In local_saves.cc.
  absl::Status Do(const calls::Save& call, const Threads& threads);
  // In local_restores.cc.
  absl::Status Do(const calls::Restore& call, const Threads& threads);

  // Ends every write, once its changes are made: dates the rows that it used,
  // tells the observers, and removes the rows past max_size. Does not throw.
  void Commit(const ChangeSet& changes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // The rows are distinct, and fall.
  void RemoveRows(Keys keys, absl::Span<RemovedRow> rows)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  int64_t SketchBytes() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return sketch_ ? sketch_->bytes() : 0;
  }
  // That of a save of `rows` rows, less what only some saves have.
  FileHeader HeaderFor(RowId rows, const calls::Succession& succession) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  Progress ProgressNow() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void TakeProgress(const Progress& saved, bool optimizer_state)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status SaveFor(Keeper keeper, const calls::Save& call,
                       const Threads& threads);
  // The rows that differ from this mark, unless a whole save is better.
  bool ChooseChanges(int64_t mark, const calls::Succession& succession,
                     SaveContents& contents) ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // These two take what was loaded, and leave in it what is to be freed. With a
  // mark, the table can later be saved as changes to that state.
  absl::Status Replace(LoadedTable& loaded, bool optimizer_state)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Patch(const ByteSource& source, LoadedTable& loaded,
                     bool optimizer_state, const Threads& threads)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Patches with each in turn, if the table is at the base of the first.
  absl::Status Advance(const calls::Restore& call,
                       std::vector<LoadedTable>& changes,
                       const Threads& threads);
  void MarkLoaded(const LoadedTable& loaded, RowId size)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Writes what `key`, whose row is `row`, reads as.
  void Read(Key key, RowId row, Unknown unknown, float* values) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Finds and reads keys. `values` has room for them.
  Buffer<RowId> FindAndRead(Keys keys, Unknown unknown, float* values,
                            const Threads& threads) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  Distribution DistributionOf(const Sampler& sampler)
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  Random NextRandom(bool inference) ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  Draw NextDraw(const DrawRequest& request, const Positives& positives,
                absl::Span<const RowId> positive_rows, const Threads& threads)
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  // Gives the step's keys their rows, and lists in `counted` those that it
  // counts.
  absl::StatusOr<std::vector<PlacedTerms>> Place(
      absl::Span<const Gradient> step, const Admission* admission,
      Growth& growth, std::vector<RowId>& counted, const Threads& threads)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // What a save holds of `client`: nothing for the keys that were removed.
  absl::StatusOr<ClientState> WithoutRemoved(const ClientState& client,
                                             const Threads& threads) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  Buffer<float> SpreadRows() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const TableOptions given_;
  const size_t dim_;

  mutable absl::Mutex mutex_;  // Guards all that follows.
  // As given, but with the current seed and learning rate.
  TableOptions options_;
  std::shared_ptr<Rows> rows_;
  std::unique_ptr<Sketch> sketch_;  // Null without min_count.
  int64_t step_ = 0;
  std::optional<int64_t> clock_;
  bool cosine_ = false;
  int64_t admissions_ = 0;
  int64_t evictions_ = 0;
  Magnitudes magnitudes_;
  RemovalLog removals_;

  FrequencyTrees trees_;
  SearchIndex index_;
  Popularity popularity_;
  Recency recency_;
  // Readers take this lock too, to use `lineage_`.
  absl::Mutex lineage_mutex_ ABSL_ACQUIRED_AFTER(mutex_);
  Lineage lineage_;
  Budget::Share share_;
  // The budget is last, since it alone keeps what it has prepared.
  const Observers observers_ = {&trees_,   &index_,   &popularity_,
                                &recency_, &lineage_, &share_};

  std::atomic<int64_t> last_removal_;
  std::atomic<int64_t> turned_away_ = 0;  // It is not saved.
  std::atomic<uint64_t> training_draws_ = 0;
  std::atomic<uint64_t> inference_draws_ = 0;
};

inline void LocalStore::Read(Key key, RowId row, Unknown unknown,
                             float* values) const {
  if (row != kNoRow)
    return rows_->storage().Read(RowStorage::kValues, row, values);
  ReadUnknown(options_, key, unknown, values);
}

}  // namespace carls
