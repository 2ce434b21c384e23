// LocalStore's optimizer steps.

#include "kernels/store/local_store.h"

#include "kernels/writes/admission.h"
#include "kernels/writes/update.h"

namespace carls {
namespace {

// Gives the step's keys their rows.
std::vector<PlacedTerms> Place(absl::Span<const Gradient> step,
                               const Rows& rows,
                               const std::optional<Admission>& admission,
                               Key padding, Edit& edit,
                               const Threads& threads) {
  std::vector<PlacedTerms> terms;
  // Counted keys go first: the others share in a row that these create.
  for (size_t g = 0; g < step.size(); ++g) {
    if (!step[g].counted) continue;
    Buffer<RowId> found =
        admission ? edit.FindOrAdd(admission->Admitted(g, padding), threads)
                  : edit.FindOrAdd(step[g].keys.keys(), threads, step[g].known);
    terms.push_back(
        {step[g].vectors.data(), step[g].key_terms, std::move(found), true});
  }
  for (const Gradient& gradient : step) {
    if (!gradient.counted) {
      terms.push_back(
          {gradient.vectors.data(), gradient.key_terms,
           rows.Find(gradient.keys.keys(), gradient.known, threads)});
    }
    terms.push_back({gradient.vectors.data(), gradient.ref_terms,
                     rows.Find(gradient.refs.span(), threads)});
  }
  edit.InitializeValues(threads);
  return terms;
}

Buffer<float> SpreadRows(const Rows& rows) {
  const size_t count = StepReport::RowsOf(rows.size(), rows.dim());
  Buffer<float> values(count * rows.dim());
  for (size_t i = 0; i < count; ++i)
    rows.storage().Read(i * rows.size() / count, &values[i * rows.dim()]);
  return values;
}

}  // namespace

void LocalStore::Do(const calls::Apply& step, const Threads& threads) {
  CheckPositive("rate_factor", step.rate_factor);
  if (!(step.decay >= 0 && std::isfinite(step.decay)))
    Refuse("decay is ", step.decay, ", but must be finite and at least 0.");
  absl::MutexLock lock(mutex_);
  removals_.DropRemoved(step.gradients, *rows_);
  Edit edit(rows_);
  std::optional<Admission> admission;
  if (options_.min_count > 1)
    admission.emplace(*rows_, edit.sketch(), options_.min_count, step.gradients,
                      threads);
  const auto place = [&] {
    return Place(step.gradients, *rows_, admission, options_.padding_key, edit,
                 threads);
  };
  std::vector<PlacedTerms> terms;
  try {
    terms = place();
  } catch (const Failure& failure) {
    if (failure.code() != Code::kResourceExhausted || !rows_.trains_when_full())
      throw;
    edit.Close();
    terms = place();
  }

  const Update update(&rows_->storage(), dim_, rows_->size(), terms, threads);
  rows_->storage().Fetch(update.rows(), Access::kWrite);
  double bound = 0;
  for (const Gradient& gradient : step.gradients) bound += gradient.bound;
  Optimizer optimizer = options_.optimizer;
  optimizer.learning_rate = progress_.learning_rate;
  // FTRL divides by the rate, so a schedule's last factors must not make it 0.
  if (step.rate_factor != 1)
    optimizer.learning_rate =
        std::max(optimizer.learning_rate * step.rate_factor, FLT_MIN);
  simd::Descent descent = {optimizer, progress_.step + 1, step.scale,
                           RandomStream(progress_.seed, Stream::kRounding)
                               .Fork(progress_.step)
                               .Bits(),
                           step.decay};
  if (optimizer.clip_norm) {
    const double norm = update.Norm() * std::abs(step.scale);
    if (norm > *optimizer.clip_norm)
      descent.scale *= *optimizer.clip_norm / norm;
  }
  const std::optional<Magnitudes> state =
      update.StateAfter(descent, magnitudes_, bound);
  if (!state) {
    Refuse("The waiting step of table \"", options_.name, "\" would overflow ",
           NameOf(options_.value_type), ": its gradient is up to ",
           bound * std::abs(step.scale), " and the learning rate is ",
           optimizer.learning_rate,
           ". The step was discarded, and the table is as it was.");
  }
  if (step.report != nullptr) {
    step.report->values = SpreadRows(*rows_);
    update.Report(descent, *step.report);
  }
  edit.changes.rewritten = {update.rows()};
  edit.changes.recounted = edit.changes.used = update.counted();
  // Only under max_size does the order of use matter.
  std::vector<RowId> in_order;
  if (options_.max_size) {
    for (const PlacedTerms& part : terms) {
      if (part.counted)
        in_order.insert(in_order.end(), part.rows.begin(), part.rows.end());
    }
    edit.changes.used = in_order;
  }
  edit.Commit([&](Rows& rows) {
    magnitudes_.Cover(
        {update.Apply(descent, rows), state->state, state->ratio});
    progress_.admissions += edit.changes.created;
    turned_away_ += edit.turned_away();
    ++progress_.step;
    for (const Gradient& gradient : step.gradients) {
      progress_.cosine = gradient.cosine.value_or(progress_.cosine);
      progress_.temperature =
          gradient.temperature.value_or(progress_.temperature);
    }
    if (admission) admission->Count(rows, edit.changes);
  });
}

void LocalStore::Do(const calls::SetLearningRate& call, const Threads&) {
  CheckPositive("learning_rate", call.rate);
  absl::MutexLock lock(mutex_);
  progress_.learning_rate = call.rate;
}

}  // namespace carls
