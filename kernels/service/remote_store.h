#ifndef CARLS_KERNELS_SERVICE_REMOTE_STORE_H_
#define CARLS_KERNELS_SERVICE_REMOTE_STORE_H_

#include <atomic>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "kernels/service/client.h"
#include "kernels/table/store.h"

namespace carls {

// A table on a server. Each write has a number by which the server knows a
// repeat, so a step is sent until it is answered and is still applied once.
class RemoteStore final : public Store {
 public:
  RemoteStore(TableOptions options, std::string address, int64_t timeout_ms);

  const std::string& address() const { return address_; }
  int64_t client_id() const { return client_id_; }
  int64_t table_id() const { return table_id_; }  // 0 until the first call.

  // Creates the table on the server unless it is there, and describes it.
  // Without this, the first call joins the table that is there, with the
  // environment's credentials. Either way the store then serves that table or
  // none.
  absl::StatusOr<TableInfo> Open(const Credentials& credentials,
                                 const Threads& threads);

  // A negative one is no limit.
  void SetTimeout(int64_t milliseconds) { timeout_ms_ = milliseconds; }
  // A hasty call is tried once, and briefly.
  void SetHasty(bool hasty) { hasty_ = hasty; }
  // Whether the last call that was not hasty got no answer.
  bool is_away() const { return away_; }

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
  absl::Status Settle(const Threads& threads) override;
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

 private:
  // A request that is being put together.
  struct Request {
    absl::string_view method;
    Proto proto;
    const Threads& threads;
  };

  Client::Patience patience() const;
  // These two learn from how a call ended, and from its reply.
  absl::Status Note(absl::Status status) const;
  void NoteRemovals(const Proto& reply);
  absl::StatusOr<TableInfo> Join(absl::string_view method,
                                 const Credentials& credentials,
                                 const Threads& threads)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(join_mutex_);
  // Joins the table if need be, and fills in the header.
  absl::StatusOr<Request> Begin(absl::string_view method,
                                const Threads& threads);
  absl::StatusOr<Request> Begin(absl::string_view method, Keys keys,
                                const Threads& threads);
  absl::StatusOr<Request> Begin(absl::string_view method, Batch batch,
                                const Threads& threads);

  // These call `receive` once, and for each of a stream of replies.
  absl::Status Read(const Request& request, Client::Receive receive) const;
  absl::Status ReadStream(const Request& request,
                          Client::Receive receive) const;

  absl::Status Write(Request request);
  // Gives the request its number, and sends it after the unanswered steps.
  absl::Status Write(Request request, Client::Send send);
  void Number(Request& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(write_mutex_);

  // The last step fills `report`, unless that is null.
  absl::Status SendSteps(const Threads& threads, StepReport* report = nullptr)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(write_mutex_);

  const TableOptions options_;
  const std::string address_;
  const int64_t client_id_;
  std::atomic<int64_t> timeout_ms_;
  std::atomic<bool> hasty_ = false;
  mutable std::atomic<bool> away_ = false;
  std::atomic<int64_t> last_removal_ = 0;

  // These two are set once, under the lock.
  absl::Mutex join_mutex_;
  std::unique_ptr<Client> client_;
  std::atomic<int64_t> table_id_ = 0;

  // Writes go one at a time, so the server need only remember the last.
  absl::Mutex write_mutex_;
  int64_t sequence_ ABSL_GUARDED_BY(write_mutex_) = 0;
  std::deque<std::vector<absl::Cord>> unanswered_steps_
      ABSL_GUARDED_BY(write_mutex_);
  // Lets a read pass a long write without the lock.
  std::atomic<bool> has_unanswered_steps_ = false;
};

}  // namespace carls

#endif  // CARLS_KERNELS_SERVICE_REMOTE_STORE_H_
