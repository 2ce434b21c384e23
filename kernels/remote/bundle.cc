#include "kernels/remote/bundle.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <utility>

#include "absl/algorithm/container.h"
#include "kernels/base/limits.h"

namespace carls {
namespace {

// Larger calls gain nothing from going together.
constexpr double kMostBundleBytes = 64 << 20;

absl::Status RunInTurn(absl::Span<const Bundle::Task> tasks,
                       const Threads& threads) {
  absl::Status status;
  for (const auto& [table, store, pool] : tasks) {
    const absl::Status own =
        pool ? table->Run(*pool, threads) : table->Flush(threads);
    if (IsUnanswered(own)) return own;  // The others would wait as long.
    status.Update(own);
  }
  return status;
}

}  // namespace

absl::Status Bundle::RunAll(absl::Span<const Task> tasks,
                            const Threads& threads) {
  std::map<absl::string_view, std::vector<Task>> by_server;
  for (const Task& task : tasks)
    by_server[task.store->address()].push_back(task);
  absl::Status status;
  for (const auto& [address, own] : by_server)
    status.Update(own.size() == 1 ? RunInTurn(own, threads)
                                  : RunOnOneServer(own, threads));
  return status;
}

absl::Status Bundle::RunOnOneServer(absl::Span<const Task> tasks,
                                    const Threads& threads) {
  TimeLimits limits;
  for (const Task& task : tasks) {
    CARLS_RETURN_IF_ERROR(task.store->JoinIfNew(threads));
    limits.timeout = std::min(limits.timeout, task.store->limits().timeout);
  }
  std::vector<Bundle> shares(tasks.size());
  const auto for_tables = [&](const auto& work) {
    constexpr size_t kTablesWorthAThread = 4;
    std::vector<absl::Status> results(tasks.size());
    threads.For(tasks.size(), kTablesWorthAThread,
                [&](size_t begin, size_t end) {
                  for (size_t t = begin; t < end; ++t) results[t] = work(t);
                });
    absl::Status status;
    for (const absl::Status& result : results) status.Update(result);
    return status;
  };
  CARLS_RETURN_IF_ERROR(
      for_tables([&](size_t t) { return shares[t].Fill(tasks[t], threads); }));
  pb::Parts request;
  std::vector<size_t> first_calls = {0};
  double bytes = 0;
  for (size_t t = 0; t < tasks.size(); ++t) {
    absl::c_move(shares[t].requests_, std::back_inserter(request.parts));
    first_calls.push_back(first_calls[t] + shares[t].steps_ +
                          (tasks[t].pool != nullptr));
    bytes += shares[t].bytes_;
  }
  if (request.parts.empty()) return absl::OkStatus();
  if (bytes > kMostBundleBytes) return RunInTurn(tasks, threads);

  const Connection& connection = *tasks[0].store->connection_;
  absl::Status refusal;
  const auto take = [&](const pb::Parts& replies) {
    CARLS_RETURN_IF_ERROR(CheckRange("The number of parts",
                                     replies.parts.size(), first_calls.back(),
                                     first_calls.back()));
    refusal = for_tables([&](size_t t) {
      return shares[t].Take(tasks[t], replies.parts.data() + first_calls[t]);
    });
    return absl::OkStatus();
  };
  const absl::Status status = connection.Ask<calls::Together>(
      Sending(request), take, limits, threads.cancellation());
  for (const Task& task : tasks) task.store->Note(status).IgnoreError();
  return status.ok() ? connection.WithAddress(refusal) : status;
}

absl::Status Bundle::Fill(const Task& task, const Threads& threads) {
  const auto [table, store, pool] = task;
  CARLS_RETURN_IF_ERROR(table->HandOver(threads));
  if (store->has_unanswered_steps_) {
    absl::MutexLock lock(store->write_mutex_);
    first_step_ = store->ended_steps_;
    steps_ = store->unanswered_steps_.size();
    for (const RemoteStore::Step& step : store->unanswered_steps_)
      Add(Rpc<calls::Apply>::kName, step.requests);
  }
  if (pool == nullptr) return absl::OkStatus();
  bytes_ += pool->sums.size() * sizeof(float);
  Add(Rpc<calls::Pool>::kName, {Serialize(store->RequestOf(*pool))});
  return absl::OkStatus();
}

void Bundle::Add(absl::string_view method,
                 absl::Span<const absl::Cord> requests) {
  for (const absl::Cord& request : requests) {
    pb::Part& part = requests_.emplace_back();
    part.independent = requests_.size() == 1;
    part.method = std::exchange(method, {});
    part.message.bytes = request;
    bytes_ += request.size();
  }
}

absl::Status Bundle::Take(const Task& task, const pb::Part* replies) const {
  const auto answer = [&](int64_t call) {
    return absl::Status(static_cast<absl::StatusCode>(replies[call].code),
                        replies[call].error);
  };
  RemoteStore& store = *task.store;
  absl::Status status;
  for (int64_t i = 0; i < steps_; ++i) {
    status.Update(answer(i));
    // Another thread may have sent it meanwhile. The server takes each once.
    absl::MutexLock lock(store.write_mutex_);
    if (store.ended_steps_ == first_step_ + i) store.EndStep(answer(i));
  }
  if (!status.ok() || task.pool == nullptr) return status;
  CARLS_RETURN_IF_ERROR(answer(steps_));
  CARLS_ASSIGN_OR_RETURN(auto reply,
                         Parse<pb::Rows>(replies[steps_].message.bytes));
  return store.TakeReply(*task.pool, reply);
}

}  // namespace carls
