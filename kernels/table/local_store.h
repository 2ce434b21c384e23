#ifndef CARLS_KERNELS_TABLE_LOCAL_STORE_H_
#define CARLS_KERNELS_TABLE_LOCAL_STORE_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "kernels/table/admission.h"
#include "kernels/table/budget.h"
#include "kernels/table/coded_rows.h"
#include "kernels/table/frequency_tree.h"
#include "kernels/table/growth.h"
#include "kernels/table/memo.h"
#include "kernels/table/options.h"
#include "kernels/table/removal_log.h"
#include "kernels/table/rows.h"
#include "kernels/table/store.h"
#include "kernels/table/update.h"

namespace carls {

// A store in this process's memory. Readers share one lock; a writer has it
// alone and uses all threads inside it.
class LocalStore final : public Store {
 public:
  explicit LocalStore(TableOptions options,
                      std::shared_ptr<Budget> budget = nullptr,
                      const RemovalLog::State& removals = {});

  absl::StatusOr<Stats> GetStats(const Threads& threads) override;
  absl::Status Lookup(Keys keys, Unknown unknown, absl::Span<float> values,
                      const Threads& threads) override;
  absl::Status LookupRefs(absl::Span<const RowRef> refs,
                          absl::Span<float> values,
                          const Threads& threads) override;
  absl::Status Counts(Keys keys, absl::Span<int64_t> counts,
                      const Threads& threads) override;
  absl::Status Slots(Keys keys, absl::Span<float> slots,
                     const Threads& threads) override;
  absl::Status Export(
      absl::FunctionRef<absl::StatusOr<float*>(int64_t rows)> allocate,
      KeySink keys, const Threads& threads) override;
  absl::Status Add(Keys keys, const Threads& threads) override;
  absl::Status Assign(const Assignment& assignment,
                      const Threads& threads) override;
  absl::Status Remove(Keys keys, const Threads& threads) override;
  int64_t LastRemoval() const override { return last_removal_; }
  absl::Status Apply(const Step& step, const Threads& threads) override;
  absl::Status SetLearningRate(float rate, const Threads& threads) override;
  absl::StatusOr<double> Weigh(const Sampler& sampler, Keys keys,
                               absl::Span<double> weights,
                               const Threads& threads) override;
  absl::StatusOr<Sample> DrawSample(const DrawRequest& request,
                                    const Positives& positives,
                                    SampleContents contents,
                                    const Threads& threads) override;
  absl::Status PerExampleLoss(const DrawRequest& request,
                              const Objective& objective, Batch batch,
                              const LossParts& parts,
                              const Threads& threads) override;
  absl::Status ExactLoss(Batch batch, absl::Span<float> losses,
                         const Threads& threads) override;
  absl::Status Save(const ClientState& client, ByteSink sink,
                    const Threads& threads) override;
  absl::Status Restore(const ByteSource& source, bool optimizer_state,
                       const Threads& threads) override;
  absl::Status Search(const SearchRequest& request, KeySink keys,
                      absl::Span<float> scores,
                      const Threads& threads) override;

  RemovalLog::State Removals() const;

  // These two are a shard's parts of a draw and of ExactLoss.
  absl::Status MakeOffer(const DrawRequest& request, const Positives& positives,
                         AllocateMemo allocate, const Threads& threads);
  std::vector<simd::ExpSum> SumOverOthers(Batch batch, const Threads& threads);

 private:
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
  // These two do not throw. The first follows Rows::Remove.
  void NoteRemoved(absl::Span<const RowId> rows)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Marks `used` as recent, and removes rows past max_size.
  void Evict(absl::Span<const RowId> used)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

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
  Budget::Share share_;
  int64_t step_ = 0;
  int64_t admissions_ = 0;
  int64_t evictions_ = 0;
  Magnitudes magnitudes_;
  // Derived from the rows. Every writer tells them what it changed.
  FrequencyTrees trees_;
  CodedRows coded_;
  RemovalLog removals_;

  std::atomic<int64_t> last_removal_;
  std::atomic<uint64_t> training_draws_ = 0;
  std::atomic<uint64_t> inference_draws_ = 0;
};

inline void LocalStore::Read(Key key, RowId row, Unknown unknown,
                             float* values) const {
  const absl::Span<float> out(values, dim_);
  if (row != kNoRow) {
    std::copy_n(rows_->values(row), dim_, values);
  } else if (key == options_.padding_key) {
    std::fill(out.begin(), out.end(), 0.0f);
  } else if (unknown == Unknown::kInitialValue) {
    options_.initializer.Fill(options_.seed, Fingerprint(key), out);
  } else {
    options_.initializer.FillWithMean(out);
  }
}

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_LOCAL_STORE_H_
