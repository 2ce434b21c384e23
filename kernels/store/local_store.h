#ifndef CARLS_KERNELS_STORE_LOCAL_STORE_H_
#define CARLS_KERNELS_STORE_LOCAL_STORE_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/memory.h"
#include "kernels/base/random.h"
#include "kernels/base/threads.h"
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
#include "kernels/rows/admission.h"
#include "kernels/rows/budget.h"
#include "kernels/rows/growth.h"
#include "kernels/rows/observer.h"
#include "kernels/rows/recency.h"
#include "kernels/rows/removal_log.h"
#include "kernels/rows/row_storage.h"
#include "kernels/rows/rows.h"
#include "kernels/rows/sketch.h"
#include "kernels/rows/update.h"
#include "kernels/sampling/frequency_tree.h"
#include "kernels/sampling/sampler.h"
#include "kernels/search/popularity.h"
#include "kernels/simd/activations.h"
#include "kernels/store/calls.h"
#include "kernels/store/store.h"

namespace carls {

// A store in this process's memory. Readers share one lock; a writer has it
// alone and uses all threads inside it.
class LocalStore final : public Store {
 public:
  explicit LocalStore(TableOptions options,
                      std::shared_ptr<Budget> budget = nullptr,
                      const RemovalLog::State& removals = {});

  int64_t LastRemoval() const override { return last_removal_; }
  RemovalLog::State Removals() const;

  // These two are a shard's parts of a draw and of ExactLoss.
  absl::Status DrawWithTimes(const DrawRequest& request,
                             const Positives& positives, AllocateMemo allocate,
                             const Threads& threads);
  std::vector<simd::ExpSum> SumOverOthers(Batch batch, const Threads& threads);

 private:
  // Holds both locks.
  struct ABSL_SCOPED_LOCKABLE WriterLock {
    explicit WriterLock(LocalStore& store)
        ABSL_EXCLUSIVE_LOCK_FUNCTION(store.writers_mutex_, store.mutex_)
        : first(store.writers_mutex_), second(store.mutex_) {}
    ~WriterLock() ABSL_UNLOCK_FUNCTION() {}
    absl::MutexLock first, second;
  };

  absl::Status Dispatch(calls::Any call, const Threads& threads) override;
  // In local_reads.cc.
  absl::Status Do(calls::Describe& call, const Threads& threads);
  absl::Status Do(const calls::Lookup& call, const Threads& threads);
  absl::Status Do(const calls::Counts& call, const Threads& threads);
  absl::Status Do(const calls::Slots& call, const Threads& threads);
  absl::Status Do(const calls::Export& call, const Threads& threads);
  // In local_searches.cc.
  absl::Status Do(const calls::Search& call, const Threads& threads);
  absl::Status Do(const calls::Score& call, const Threads& threads);
  absl::Status Do(const calls::MostCommon& call, const Threads& threads);
  absl::Status Do(const calls::BuildIndex& call, const Threads& threads);
  // In local_tags.cc.
  absl::Status Do(calls::ListTags& call, const Threads& threads);
  absl::Status Do(const calls::Tag& call, const Threads& threads);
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
  // In local_saves.cc.
  absl::Status Do(const calls::Save& call, const Threads& threads);
  absl::Status Do(const calls::Restore& call, const Threads& threads);

  // Ends every write, once its changes are made: tells the observers, and
  // removes the rows past max_size. Does not throw.
  void Commit(const ChangeSet& changes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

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
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(writers_mutex_);
  Buffer<float> SpreadRows() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const TableOptions given_;
  const size_t dim_;

  // A writer takes this first, and a save takes it alone. So a writer that
  // waits for a save is not yet in line for `mutex_`, where readers would queue
  // behind it.
  absl::Mutex writers_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  // What follows is written under both locks, and read under either.
  mutable absl::Mutex mutex_;
  // As given, but with the current seed and learning rate.
  TableOptions options_;
  std::unique_ptr<Rows> rows_;
  std::unique_ptr<Sketch> sketch_;  // Null without min_count.
  int64_t step_ = 0;
  int64_t admissions_ = 0;
  int64_t evictions_ = 0;
  Magnitudes magnitudes_;
  RemovalLog removals_;

  FrequencyTrees trees_;
  SearchIndex index_;
  Popularity popularity_;
  Recency recency_;
  Budget::Share share_;
  // The budget is last, since it alone keeps what it has prepared.
  const Observers observers_ = {&trees_, &index_, &popularity_, &recency_,
                                &share_};

  std::atomic<int64_t> last_removal_;
  std::atomic<uint64_t> training_draws_ = 0;
  std::atomic<uint64_t> inference_draws_ = 0;
};

inline void LocalStore::Read(Key key, RowId row, Unknown unknown,
                             float* values) const {
  const absl::Span<float> out(values, dim_);
  if (row != kNoRow) {
    rows_->storage().Read(RowStorage::kValues, row, values);
  } else if (key == options_.padding_key) {
    std::fill(out.begin(), out.end(), 0.0f);
  } else if (unknown == Unknown::kInitialValue) {
    options_.initializer.Fill(options_.seed, Fingerprint(key), out);
  } else {
    options_.initializer.FillWithMean(out);
  }
}

}  // namespace carls

#endif  // CARLS_KERNELS_STORE_LOCAL_STORE_H_
