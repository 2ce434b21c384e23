#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/remote/connection.h"
#include "kernels/service/messages.h"
#include "kernels/store/store.h"

namespace carls {

// A table on a server. Each write has a number by which the server knows a
// repeat, so a step is sent until it is answered and is still applied once.
class RemoteStore final : public Store {
 public:
  RemoteStore(TableOptions options, std::string address, int64_t timeout_ms);

  const std::string& address() const { return address_; }
  int64_t client_id() const { return client_id_; }
  int64_t table_id() const { return table_id_; }  // 0 until the first call.

  // Describes the table on the server. If it is not there, `create` makes it.
  // Without this, the first call joins the table that is there, with the
  // environment's credentials. Either way the store then serves that table or
  // none.
  pb::TableInfo Open(const Credentials& credentials, const Threads& threads,
                     bool create = true);

  // A negative one is no limit.
  void SetTimeout(int64_t milliseconds) { timeout_ms_ = milliseconds; }
  // A brief call is tried once, and briefly.
  void SetBrief(bool brief) { brief_ = brief; }
  // Whether the last call that was not brief got no answer.
  bool is_away() const { return away_; }

  int64_t LastRemoval() const override { return last_removal_; }
  void Settle(const Threads& threads) override;

 private:
  friend class Bundle;

  void Dispatch(calls::Any call, const Threads& threads) override;
  // A call of one request and one reply, as Wire describes it.
  template <class Call>
  void Do(Call& call, const Threads& threads);
  template <class Call>
  typename Rpc<Call>::Request RequestOf(Call& call) const;
  template <class Call>
  void TakeReply(Call& call, typename Rpc<Call>::Reply& reply);
  // The calls of several requests, or of several replies.
  void Do(calls::Export& call, const Threads& threads);
  void Do(calls::Apply& call, const Threads& threads);
  void Do(calls::Save& call, const Threads& threads);
  void Do(calls::Restore& call, const Threads& threads);

  TimeLimits limits() const;
  // Learns from how a call ended.
  void Note(const absl::Status& status) const;
  pb::TableInfo Join(bool create, const Credentials& credentials,
                     const Threads& threads)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(join_mutex_);
  void JoinIfNew(const Threads& threads);
  pb::Header NewHeader() const {
    return {options_.name, table_id_, client_id_, 0, acknowledged_, kProtocol};
  }

  template <class Call, class Take>
  void Ask(Connection::Send send, const Take& take,
           const Threads& threads) const {
    const absl::Status status = StatusOf([&] {
      connection_->Ask<Call>(send, take, limits(), threads.cancellation());
    });
    Note(status);
    Raise(status);
  }
  // Numbers the write that `header` is part of, and has `ask` send it after the
  // unanswered steps.
  void Write(pb::Header& header, absl::FunctionRef<void()> ask,
             const Threads& threads);
  // The last step fills `report`, unless that is null.
  void SendSteps(const Threads& threads, StepReport* report = nullptr)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(write_mutex_);
  // Ends the first unanswered step.
  void EndStep(const absl::Status& answer)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(write_mutex_);

  const TableOptions options_;
  const std::string address_;
  const int64_t client_id_;
  std::atomic<int64_t> timeout_ms_;
  std::atomic<bool> brief_ = false;
  mutable std::atomic<bool> away_ = false;
  std::atomic<int64_t> last_removal_ = 0;

  // These two are set once, under the lock.
  absl::Mutex join_mutex_;
  std::unique_ptr<Connection> connection_;
  std::atomic<int64_t> table_id_ = 0;

  // Writes go one at a time, so the server need only remember the last.
  absl::Mutex write_mutex_;
  int64_t sequence_ ABSL_GUARDED_BY(write_mutex_) = 0;
  std::atomic<int64_t> acknowledged_ = 0;
  struct Step {
    std::vector<absl::Cord> requests;
    // Or 0, for one that a group of replicas sends.
    int64_t sequence;
  };
  std::deque<Step> unanswered_steps_ ABSL_GUARDED_BY(write_mutex_);
  int64_t ended_steps_ ABSL_GUARDED_BY(write_mutex_) = 0;
  // Lets a read pass a long write without the lock.
  std::atomic<bool> has_unanswered_steps_ = false;
};

template <class Call>
typename Rpc<Call>::Request RemoteStore::RequestOf(Call& call) const {
  typename Rpc<Call>::Request request = {NewHeader()};
  Wire(Wire::Mode::kWrite, options_).Carry(call, request);
  return request;
}

template <class Call>
void RemoteStore::TakeReply(Call& call, typename Rpc<Call>::Reply& reply) {
  Wire wire(Wire::Mode::kRead, options_);
  wire.Carry(call, reply);
  for (int64_t known = last_removal_;
       known < wire.last_removal &&
       !last_removal_.compare_exchange_weak(known, wire.last_removal);) {
  }
}

}  // namespace carls
