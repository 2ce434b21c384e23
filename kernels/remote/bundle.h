#pragma once

#include <algorithm>
#include <iterator>
#include <map>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "kernels/base/limits.h"
#include "kernels/client/client.h"
#include "kernels/remote/remote_store.h"

namespace carls {

// Calls on several tables of one server, which share a round trip.
class Bundle {
 public:
  // A table's Flush, and then `pool` unless that is null.
  struct Task {
    Client* table;
    RemoteStore* store;
    calls::Pool* pool;
  };

  // Sends one bundle to each server. A table that fails does not stop the
  // others' steps.
  static void RunAll(absl::Span<const Task> tasks, const Threads& threads) {
    std::map<absl::string_view, std::vector<Task>> by_server;
    for (const Task& task : tasks)
      by_server[task.store->address()].push_back(task);
    absl::Status status;
    for (const auto& server : by_server) {
      const auto run = server.second.size() == 1 ? RunInTurn : RunOnOneServer;
      status.Update(StatusOf([&] { run(server.second, threads); }));
    }
    Raise(status);
  }

 private:
  // Larger calls gain nothing from going together.
  static constexpr double kMostBundleBytes = 64 << 20;

  static void RunInTurn(absl::Span<const Task> tasks, const Threads& threads) {
    absl::Status status;
    for (const Task& task : tasks) {
      const absl::Status own = StatusOf([&] {
        task.pool ? task.table->Run(*task.pool, threads)
                  : task.table->Flush(threads);
      });
      if (IsUnanswered(own)) Raise(own);  // The others would wait as long.
      status.Update(own);
    }
    Raise(status);
  }

  static void RunOnOneServer(absl::Span<const Task> tasks,
                             const Threads& threads) {
    TimeLimits limits;
    for (const Task& task : tasks) {
      task.store->JoinIfNew(threads);
      limits.timeout = std::min(limits.timeout, task.store->limits().timeout);
    }
    std::vector<Bundle> shares(tasks.size());
    constexpr size_t kTablesWorthAThread = 4;
    Raise(threads.TryEach(tasks.size(), kTablesWorthAThread, [&](size_t t) {
      shares[t].Fill(tasks[t], threads);
    }));
    pb::Parts request;
    std::vector<size_t> first_calls = {0};
    double bytes = 0;
    for (size_t t = 0; t < tasks.size(); ++t) {
      absl::c_move(shares[t].requests_, std::back_inserter(request.parts));
      first_calls.push_back(first_calls[t] + shares[t].steps_ +
                            (tasks[t].pool != nullptr));
      bytes += shares[t].bytes_;
    }
    if (request.parts.empty()) return;
    if (bytes > kMostBundleBytes) return RunInTurn(tasks, threads);

    const Connection& connection = *tasks[0].store->connection_;
    absl::Status refusal;
    const auto take = [&](const pb::Parts& replies) {
      CheckRange("The number of parts", replies.parts.size(),
                 first_calls.back(), first_calls.back());
      refusal =
          threads.TryEach(tasks.size(), kTablesWorthAThread, [&](size_t t) {
            shares[t].Take(tasks[t], replies.parts.data() + first_calls[t]);
          });
    };
    const absl::Status status = StatusOf([&] {
      connection.Ask<calls::Together>(Sending(request), take, limits,
                                      threads.cancellation());
    });
    for (const Task& task : tasks) task.store->Note(status);
    Raise(status);
    connection.RaiseWithAddress(refusal);
  }

  // An object is one table's share: its unanswered steps, and then any pool.
  void Fill(const Task& task, const Threads& threads) {
    const auto [table, store, pool] = task;
    table->HandOver(threads);
    if (store->has_unanswered_steps_) {
      absl::MutexLock lock(store->write_mutex_);
      first_step_ = store->ended_steps_;
      steps_ = store->unanswered_steps_.size();
      for (const RemoteStore::Step& step : store->unanswered_steps_)
        Add(Rpc<calls::Apply>::kName, step.requests);
    }
    if (pool == nullptr) return;
    bytes_ += pool->sums.size() * sizeof(float);
    Add(Rpc<calls::Pool>::kName, {Serialize(store->RequestOf(*pool))});
  }

  void Add(absl::string_view method, absl::Span<const absl::Cord> requests) {
    for (const absl::Cord& request : requests) {
      pb::Part& part = requests_.emplace_back();
      part.independent = requests_.size() == 1;
      part.method = std::exchange(method, {});
      part.message.bytes = request;
      bytes_ += request.size();
    }
  }

  void Take(const Task& task, const pb::Part* replies) const {
    const auto answer = [&](int64_t call) {
      return absl::Status(static_cast<Code>(replies[call].code),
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
    Raise(status);
    if (task.pool == nullptr) return;
    Raise(answer(steps_));
    auto reply = Parse<pb::Rows>(replies[steps_].message.bytes);
    store.TakeReply(*task.pool, reply);
  }

  std::vector<pb::Part> requests_;
  // The steps, as RemoteStore::ended_steps_ counts them.
  int64_t first_step_ = 0, steps_ = 0;
  // Of the request and the reply.
  double bytes_ = 0;
};

}  // namespace carls
