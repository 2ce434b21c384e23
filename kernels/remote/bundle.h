#pragma once

#include <functional>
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
  static absl::Status RunAll(absl::Span<const Task> tasks,
                             const Threads& threads);

 private:
  // Takes the answer to one call.
  using Take =
      std::function<absl::Status(const absl::Status&, const absl::Cord& reply)>;

  static absl::Status RunOnOneServer(absl::Span<const Task> tasks,
                                     const Threads& threads);
  void Add(absl::string_view method, absl::Span<const absl::Cord> requests,
           Take take);
  void AddSteps(RemoteStore& store);
  void AddPool(RemoteStore& store, calls::Pool& pool);
  absl::Status TakeAll(const pb::Part* replies) const;

  // An object is one table's share.
  std::vector<pb::Part> requests_;
  std::vector<Take> takes_;
  // Of the request and the reply.
  double bytes_ = 0;
};

}  // namespace carls
