// LocalStore's saves and restores.

#include "kernels/store/local_store.h"

#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/base/limits.h"
#include "kernels/base/status.h"
#include "kernels/format/file_header.h"
#include "kernels/format/table_reader.h"
#include "kernels/format/table_writer.h"

namespace carls {

absl::StatusOr<ClientState> LocalStore::WithoutRemoved(
    const ClientState& client, const Threads& threads) const {
  const std::vector<int64_t>& stamps = client.last_removals;
  if (std::all_of(stamps.begin(), stamps.end(),
                  [&](int64_t stamp) { return stamp >= last_removal_; }))
    return client;
  CARLS_ASSIGN_OR_RETURN(std::vector<Gradient> gradients,
                         UnpackGradients(client.waiting, given_, threads));
  CARLS_RETURN_IF_ERROR(CheckRange("The number of last_removals", stamps.size(),
                                   gradients.size(), gradients.size()));
  for (size_t i = 0; i < stamps.size(); ++i)
    gradients[i].origin.last_removal = stamps[i];
  removals_.DropRemoved(absl::MakeSpan(gradients), *rows_);
  return ClientState{client.auto_apply, PackGradients(gradients)};
}

absl::Status LocalStore::Do(const calls::Save& call, const Threads& threads) {
  absl::MutexLock writer(writers_mutex_);
  const Progress progress = {options_.seed,
                             training_draws_,
                             inference_draws_,
                             step_,
                             options_.optimizer.learning_rate,
                             admissions_,
                             evictions_};
  CARLS_ASSIGN_OR_RETURN(const ClientState saved,
                         WithoutRemoved(call.client, threads));
  return WriteTable(given_, progress, saved, *rows_, recency_.Order(),
                    sketch_.get(), call.sink, threads);
}

absl::Status LocalStore::Do(const calls::Restore& call,
                            const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(
      LoadedTable loaded,
      ReadTable(call.source, given_, call.optimizer_state, threads));
  const Progress& progress = loaded.progress;
  const WriterLock lock(*this);
  CARLS_RETURN_IF_ERROR(observers_.Prepare(*loaded.rows));
  rows_.swap(loaded.rows);  // The old rows are freed once the locks are.
  sketch_.swap(loaded.sketch);
  magnitudes_ = loaded.magnitudes;
  admissions_ = progress.admissions;
  evictions_ = progress.evictions;
  options_.seed = progress.seed;
  training_draws_ = progress.training_draws;
  inference_draws_ = progress.inference_draws;
  step_ = call.optimizer_state ? progress.step : 0;
  options_.optimizer.learning_rate = call.optimizer_state
                                         ? progress.learning_rate
                                         : given_.optimizer.learning_rate;
  ChangeSet changes;
  changes.replaced = true;
  changes.used = loaded.order;
  Commit(changes);
  return absl::OkStatus();
}

}  // namespace carls
