// LocalStore's optimizer steps.

#include "kernels/store/local_store.h"

#include <cfloat>
#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "kernels/model/step_report.h"
#include "kernels/simd/optimizers.h"

namespace carls {

absl::StatusOr<std::vector<PlacedTerms>> LocalStore::Place(
    absl::Span<const Gradient> step, const Admission* admission, Growth& growth,
    std::vector<RowId>& counted, const Threads& threads) {
  std::vector<PlacedTerms> terms;
  // Counted keys go first: the others share in a row that these create.
  for (size_t g = 0; g < step.size(); ++g) {
    if (!step[g].counted) continue;
    CARLS_ASSIGN_OR_RETURN(
        Buffer<RowId> found,
        admission
            ? growth.FindOrAdd(admission->Admitted(g, options_.padding_key),
                               threads)
            : growth.FindOrAdd(step[g].keys.keys(), threads, step[g].known));
    counted.insert(counted.end(), found.begin(), found.end());
    terms.push_back(
        {step[g].vectors.data(), step[g].key_terms, std::move(found)});
  }
  for (const Gradient& gradient : step) {
    if (!gradient.counted) {
      terms.push_back(
          {gradient.vectors.data(), gradient.key_terms,
           rows_->Find(gradient.keys.keys(), gradient.known, threads)});
    }
    terms.push_back({gradient.vectors.data(), gradient.ref_terms,
                     rows_->Find(gradient.refs.span(), threads)});
  }
  growth.InitializeValues(threads);
  return terms;
}

Buffer<float> LocalStore::SpreadRows() const {
  const size_t count = StepReport::RowsOf(rows_->size(), dim_);
  Buffer<float> values(count * dim_);
  for (size_t i = 0; i < count; ++i)
    rows_->storage().Read(RowStorage::kValues, i * rows_->size() / count,
                          &values[i * dim_]);
  return values;
}

absl::Status LocalStore::Do(const calls::Apply& step, const Threads& threads) {
  CARLS_RETURN_IF_ERROR(CheckPositive("rate_factor", step.rate_factor));
  if (!(step.decay >= 0 && std::isfinite(step.decay))) {
    return absl::InvalidArgumentError(absl::StrCat(
        "decay is ", step.decay, ", but must be finite and at least 0."));
  }
  absl::MutexLock lock(mutex_);
  removals_.DropRemoved(step.gradients, *rows_);
  std::optional<Admission> admission;
  if (sketch_) {
    admission.emplace(*rows_, *sketch_, options_.min_count, step.gradients,
                      threads);
    share_.set_other_bytes(admission->SketchBytes());
  }
  // A step that fails gives back what it claimed for the sketch.
  const absl::Cleanup settle = [&] {
    share_.set_other_bytes(SketchBytes());
    share_.Resize(rows_->bytes()).IgnoreError();
  };
  Growth growth(*rows_, options_, observers_);
  std::vector<RowId> counted;
  const auto place = [&] {
    counted.clear();
    return Place(step.gradients, admission ? &*admission : nullptr, growth,
                 counted, threads);
  };
  auto placed = place();
  if (absl::IsResourceExhausted(placed.status()) && share_.trains_when_full()) {
    growth.Close();
    placed = place();
  }
  CARLS_ASSIGN_OR_RETURN(const auto terms, std::move(placed));

  const Update update(&rows_->storage(), dim_, terms, threads);
  const double bound = SumOfBounds(step.gradients, magnitudes_.values);
  Optimizer optimizer = options_.optimizer;
  // FTRL divides by the rate, so a schedule's last factors must not make it 0.
  if (step.rate_factor != 1)
    optimizer.learning_rate =
        std::max(optimizer.learning_rate * step.rate_factor, FLT_MIN);
  simd::Descent descent = {
      optimizer, step_ + 1, step.scale,
      RandomStream(options_.seed, Stream::kRounding).Fork(step_).Bits(),
      step.decay};
  if (optimizer.clip_norm) {
    const double norm = update.Norm() * std::abs(step.scale);
    if (norm > *optimizer.clip_norm)
      descent.scale *= *optimizer.clip_norm / norm;
  }
  const std::optional<Magnitudes> state =
      update.StateAfter(descent, magnitudes_, bound);
  if (!state) {
    return absl::InvalidArgumentError(
        absl::StrCat("The waiting step of table \"", options_.name,
                     "\" would overflow ", NameOf(options_.value_type),
                     ": its gradient is up to ", bound * std::abs(step.scale),
                     " and the learning rate is ", optimizer.learning_rate,
                     ". The step was discarded, and the table is as it was."));
  }
  if (step.report != nullptr) {
    step.report->values = SpreadRows();
    update.Report(descent, *step.report);
  }
  ChangeSet changes;
  changes.recounted = changes.used = counted;
  for (const PlacedTerms& part : terms)
    changes.rewritten.push_back(part.rows.span());
  for (const PlacedTerms& part : terms) rows_->WillChange(part.rows.span());
  magnitudes_.Cover({update.Apply(descent), state->state, state->ratio});

  admissions_ += changes.created = growth.Keep();
  turned_away_ += growth.turned_away();
  ++step_;
  for (const Gradient& gradient : step.gradients)
    cosine_ = gradient.cosine.value_or(cosine_);
  if (admission) admission->Count(changes);
  rows_->CountOnce(counted);
  Commit(changes);
  return absl::OkStatus();
}

absl::Status LocalStore::Do(const calls::SetLearningRate& call,
                            const Threads&) {
  CARLS_RETURN_IF_ERROR(CheckPositive("learning_rate", call.rate));
  absl::MutexLock lock(mutex_);
  options_.optimizer.learning_rate = call.rate;
  Commit({});
  return absl::OkStatus();
}

}  // namespace carls
