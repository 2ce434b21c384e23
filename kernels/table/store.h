// The one interface between a table's users and its rows.
//
// A call is a whole batch and is atomic. Its arguments and results are plain
// arrays, none of them B × S × D unless the caller asks for those rows, so that
// a store may as well be in another process. Whatever belongs to one user, such
// as the waiting step, is in Table.
#ifndef CARLS_KERNELS_TABLE_STORE_H_
#define CARLS_KERNELS_TABLE_STORE_H_

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/table/gradient.h"
#include "kernels/table/keys.h"
#include "kernels/table/memory.h"
#include "kernels/table/objective.h"
#include "kernels/table/options.h"
#include "kernels/table/positives.h"
#include "kernels/table/records.h"
#include "kernels/table/sampler.h"
#include "kernels/table/threads.h"

namespace carls {

struct Stats {
  int64_t rows;
  int64_t step;
  uint64_t seed;
  int64_t bytes;
  float learning_rate;
  // The rows that training has created, and that max_size has removed.
  int64_t admissions;
  int64_t evictions;
};

// Enough of a step for histograms: rows spread evenly over the table before it,
// and over those that it touched.
struct StepReport {
  static size_t RowsOf(size_t rows, size_t dim) {
    return std::min(rows, (1 << 16) / dim);
  }

  Buffer<float> values;
  // As the optimizer got them, scaled and clipped.
  Buffer<float> gradients;
  Buffer<float> updates;
};

struct Step {
  // Measured, and finite. The store drops the terms of removed keys.
  absl::Span<Gradient> gradients;
  float scale = 1;
  StepReport* report = nullptr;  // Filled in unless it is null.
  // Unless it is 0, these replicas all hold the gradients, and each applies
  // them. A server takes those of each exchange once.
  int64_t group = 0;
};

// What a save holds of the Table that asked for it.
struct ClientState {
  bool auto_apply = true;
  // From PackGradients.
  std::string waiting;
  // Each of those gradients' Origin::last_removal. A save does not hold them.
  std::vector<int64_t> last_removals = {};
};

// What a key without a row reads as.
enum class Unknown { kInitialValue, kMean };

// The count of a key without a row.
inline constexpr int64_t kNoCount = -1;

// What Assign writes. Empty `counts` or `slots` leave those as they are.
struct Assignment {
  size_t slot_width() const {
    return keys.empty() ? 0 : slots.size() / keys.size();
  }

  Assignment WithoutFirst(size_t count, size_t dim) const {
    return {keys.subspan(count), values.subspan(count * dim),
            counts.subspan(counts.empty() ? 0 : count),
            slots.subspan(count * slot_width()), first_slot};
  }

  Keys keys;
  absl::Span<const float> values;
  absl::Span<const int64_t> counts = {};
  // For each key, the same run of its slots' floats, from `first_slot` on.
  absl::Span<const float> slots = {};
  int64_t first_slot = 0;
};

// Which of Sample::keys and Sample::values a caller wants.
struct SampleContents {
  bool keys;
  bool values;
};

// A draw of negatives, with copies of the rows that the batch needs.
struct Sample {
  static constexpr int32_t kVoid = -1;

  int64_t table_size;
  // The distinct negatives, and their keys if asked for.
  std::vector<RowRef> negatives;
  OwnedKeys keys;
  // A row for each of Positives::keys, then one for each of `negatives`.
  Buffer<float> values;

  // As in Draw, but a slot is a place in `negatives`, or kVoid.
  size_t width;
  Buffer<int32_t> slots;
  Buffer<float> log_counts;
  Buffer<float> positive_log_counts;
  // Each positive's place in `negatives`, or kVoid.
  Buffer<int32_t> positive_places;
};

// A batch of examples: `inputs` is row-major, with a row for each.
struct Batch {
  const Positives& positives;
  absl::Span<const float> inputs;
  // Whether the table's rows are scored as if they had norm 1.
  bool unit_rows = false;
  // False only for a client of an earlier release, which makes Term::kOwnRow.
  bool own_directions = true;
};

// The losses of a batch's unmasked examples, and their derivatives by the
// inputs, the offset and each slot's score.
struct LossParts {
  absl::Span<float> losses;
  absl::Span<float> input_gradients;
  absl::Span<float> offset_gradients;
  absl::Span<float> positive_coefficients;
  // Row-major, `stride` to an example.
  absl::Span<float> negative_coefficients;
  size_t stride;
  // A row for each column of the above if shared, else for each element.
  absl::Span<RowRef> negatives;
  // These two are empty but for PerExampleLoss with unit_rows: the positives'
  // rows, and what multiple of its own direction each negative's gradient
  // holds.
  absl::Span<float> positive_values = {};
  absl::Span<float> own_coefficients = {};
};

struct SearchRequest {
  absl::Span<const float> queries;
  size_t k;
  bool cosine;
  // A list for each query.
  KeyLists exclude;
  std::optional<Keys> allow;
  // With this, the keys are drawn from the softmax of their scores over it, and
  // get log probabilities for scores. There is then no `allow`.
  std::optional<float> temperature = std::nullopt;
  // For a shard of such a draw, which fills them: the noisy logit that ranks
  // each key drawn, and each query's log Σ exp(logit).
  absl::Span<double> ranks = {};
  absl::Span<double> log_totals = {};
};

// Safe to call from many threads. A call that fails changes nothing, but a
// write that a server did not answer may yet take effect, once.
class Store {
 public:
  virtual ~Store() = default;

  virtual absl::StatusOr<Stats> GetStats(const Threads& threads) = 0;

  virtual absl::Status Lookup(Keys keys, Unknown unknown,
                              absl::Span<float> values,
                              const Threads& threads) = 0;
  // A row that has gone reads as zeros.
  virtual absl::Status LookupRefs(absl::Span<const RowRef> refs,
                                  absl::Span<float> values,
                                  const Threads& threads) = 0;
  virtual absl::Status Counts(Keys keys, absl::Span<int64_t> counts,
                              const Threads& threads) = 0;
  // A key without a row has what a new row would, and padding has zeros.
  virtual absl::Status Slots(Keys keys, absl::Span<float> slots,
                             const Threads& threads) = 0;
  // Calls allocate(rows) once, for room for the values, and then fills it.
  virtual absl::Status Export(
      absl::FunctionRef<absl::StatusOr<float*>(int64_t rows)> allocate,
      KeySink keys, const Threads& threads) = 0;

  virtual absl::Status Add(Keys keys, const Threads& threads) = 0;
  virtual absl::Status Assign(const Assignment& assignment,
                              const Threads& threads) = 0;
  virtual absl::Status Remove(Keys keys, const Threads& threads) = 0;
  // The stamp of the latest Remove that this user's calls have come after. A
  // gradient with an earlier one has no effect on the keys removed since.
  virtual int64_t LastRemoval() const = 0;
  // One optimizer step on the sum of the gradients.
  virtual absl::Status Apply(const Step& step, const Threads& threads) = 0;
  virtual absl::Status SetLearningRate(float rate, const Threads& threads) = 0;
  // Completes the steps that Apply got no answer to.
  virtual absl::Status Settle(const Threads&) { return absl::OkStatus(); }

  // Writes each key's weight in a draw, which without a row is what a new row's
  // would be. Returns the weight of all rows.
  virtual absl::StatusOr<double> Weigh(const Sampler& sampler, Keys keys,
                                       absl::Span<double> weights,
                                       const Threads& threads) = 0;
  virtual absl::StatusOr<Sample> DrawSample(const DrawRequest& request,
                                            const Positives& positives,
                                            SampleContents contents,
                                            const Threads& threads) = 0;
  // The loss over negatives that each example draws for itself. These are too
  // many to copy, so it is computed beside the rows. The stride is num_samples.
  virtual absl::Status PerExampleLoss(const DrawRequest& request,
                                      const Objective& objective, Batch batch,
                                      const LossParts& parts,
                                      const Threads& threads) = 0;
  // The softmax loss over all rows, of each unmasked example.
  virtual absl::Status ExactLoss(Batch batch, absl::Span<float> losses,
                                 const Threads& threads) = 0;

  // Writes the state between two steps. Writers wait for it, and readers do
  // not.
  virtual absl::Status Save(const ClientState& client, ByteSink sink,
                            const Threads& threads) = 0;
  // Replaces the rows, the seed and the draws. The slots, step and learning
  // rate are the saved ones with `optimizer_state`, else a new table's.
  virtual absl::Status Restore(const ByteSource& source, bool optimizer_state,
                               const Threads& threads) = 0;

  // Fills k places for each query, best first.
  virtual absl::Status Search(const SearchRequest& request, KeySink keys,
                              absl::Span<float> scores,
                              const Threads& threads) = 0;
};

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_STORE_H_
