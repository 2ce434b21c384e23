#pragma once

#include <vector>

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
  static void RunAll(absl::Span<const Task> tasks, const Threads& threads);

 private:
  static void RunOnOneServer(absl::Span<const Task> tasks,
                             const Threads& threads);

  // An object is one table's share: its unanswered steps, and then any pool.
  void Fill(const Task& task, const Threads& threads);
  void Add(absl::string_view method, absl::Span<const absl::Cord> requests);
  void Take(const Task& task, const pb::Part* replies) const;

  std::vector<pb::Part> requests_;
  // The steps, as RemoteStore::ended_steps_ counts them.
  int64_t first_step_ = 0, steps_ = 0;
  // Of the request and the reply.
  double bytes_ = 0;
};

}  // namespace carls
