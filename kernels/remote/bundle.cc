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
  CARLS_RETURN_IF_ERROR(for_tables([&](size_t t) {
    CARLS_RETURN_IF_ERROR(tasks[t].table->HandOver(threads));
    shares[t].AddSteps(*tasks[t].store);
    if (tasks[t].pool != nullptr)
      shares[t].AddPool(*tasks[t].store, *tasks[t].pool);
    return absl::OkStatus();
  }));
  pb::Parts request;
  std::vector<size_t> first_calls = {0};
  double bytes = 0;
  for (Bundle& share : shares) {
    absl::c_move(share.requests_, std::back_inserter(request.parts));
    first_calls.push_back(first_calls.back() + share.takes_.size());
    bytes += share.bytes_;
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
      return shares[t].TakeAll(replies.parts.data() + first_calls[t]);
    });
    return absl::OkStatus();
  };
  const absl::Status status = connection.Ask<Rpc<calls::Together>>(
      request, take, limits, threads.cancellation());
  for (const Task& task : tasks) task.store->Note(status).IgnoreError();
  return status.ok() ? connection.WithAddress(refusal) : status;
}

void Bundle::Add(absl::string_view method,
                 absl::Span<const absl::Cord> requests, Take take) {
  for (const absl::Cord& request : requests) {
    pb::Part& part = requests_.emplace_back();
    part.independent = requests_.size() == 1;
    part.method = std::exchange(method, {});
    part.message.bytes = request;
    bytes_ += request.size();
  }
  takes_.push_back(std::move(take));
}

absl::Status Bundle::TakeAll(const pb::Part* replies) const {
  absl::Status status;
  for (const Take& take : takes_) {
    const pb::Part& reply = *replies++;
    status.Update(take(
        absl::Status(static_cast<absl::StatusCode>(reply.code), reply.error),
        reply.message.bytes));
  }
  return status;
}

// Another thread may send the same steps meanwhile. The server takes each once.
void Bundle::AddSteps(RemoteStore& store) {
  if (!store.has_unanswered_steps_) return;
  absl::MutexLock lock(store.write_mutex_);
  int64_t number = store.ended_steps_;
  for (const RemoteStore::Step& step : store.unanswered_steps_) {
    Add(Rpc<calls::Apply>::kName, step.requests,
        [&store, number = number++](const absl::Status& answer,
                                    const absl::Cord&) {
          absl::MutexLock lock(store.write_mutex_);
          if (store.ended_steps_ == number) store.EndStep(answer);
          return answer;
        });
  }
}

void Bundle::AddPool(RemoteStore& store, calls::Pool& pool) {
  bytes_ += pool.sums.size() * sizeof(float);
  Add(Rpc<calls::Pool>::kName, {Serialize(store.RequestOf(pool))},
      [&store, &pool](const absl::Status& answer,
                      const absl::Cord& bytes) -> absl::Status {
        CARLS_RETURN_IF_ERROR(answer);
        CARLS_ASSIGN_OR_RETURN(auto reply, Parse<pb::Rows>(bytes));
        return store.TakeReply(pool, reply);
      });
}

}  // namespace carls
