// What the server does for each method on a table. Each checks its request.
#ifndef CARLS_KERNELS_SERVICE_ANSWERS_H_
#define CARLS_KERNELS_SERVICE_ANSWERS_H_

#include "kernels/service/exchange.h"

namespace carls::answers {

// In row_answers.cc.
absl::Status Lookup(const TableExchange& call);
absl::Status Counts(const TableExchange& call);
absl::Status Slots(const TableExchange& call);
absl::Status Export(const TableExchange& call);
absl::Status Search(const TableExchange& call);
absl::Status Assign(const TableExchange& call);
absl::Status Add(const TableExchange& call);
absl::Status Remove(const TableExchange& call);

// In training_answers.cc.
absl::Status Apply(const TableExchange& call);
absl::Status SetLearningRate(const TableExchange& call);
absl::Status Weigh(const TableExchange& call);
absl::Status DrawSample(const TableExchange& call, const Positives& positives);
absl::Status PerExampleLoss(const TableExchange& call, Batch batch);
absl::Status ExactLoss(const TableExchange& call, Batch batch);

// In save_answers.cc.
absl::Status Save(const TableExchange& call);
absl::Status Restore(const TableExchange& call);

}  // namespace carls::answers

#endif  // CARLS_KERNELS_SERVICE_ANSWERS_H_
