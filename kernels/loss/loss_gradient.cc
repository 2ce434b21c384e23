#include "kernels/loss/loss_gradient.h"

#include "kernels/loss/exact_loss.h"
#include "kernels/loss/losses.h"
#include "kernels/loss/shared_loss.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

class LossGradient {
 public:
  // Refuses a memo that is not that of a forward pass with these shapes.
  LossGradient(const TableOptions& options, const Backward& pass,
               const Threads& threads)
      : memo_(LossMemo::Open(pass.memo, options.key_type)),
        positives_(memo_.keys.lists(), options.padding_key, header_.hardest),
        dim_(options.width()),
        count_(positives_.unmasked.size()),
        similarity_{header_.cosine != 0, header_.temperature, options.bias},
        pass_(pass),
        threads_(threads) {
    std::tie(input_slopes_, offset_slopes_, positive_slopes_, negative_slopes_,
             negatives_, rows_, own_slopes_, places_) = memo_.arrays;
    const bool reduced = header_.reduction != Reduction::kNone;
    if (header_.columns > kMaxRows ||
        memo_.sizes != MemoSizes(header_, positives_, dim_, options.bias) ||
        pass.inputs.size() != positives_.examples() * dim_ ||
        pass.upstream.size() != (reduced ? 1 : positives_.examples()))
      RefuseForeignMemo();
    for (int32_t example : positives_.unmasked)
      weights_.push_back(pass.upstream[reduced ? 0 : example] /
                         Divisor(header_.reduction, positives_));
  }

  float ToOffset() const {
    return std::inner_product(weights_.begin(), weights_.end(),
                              offset_slopes_.begin(), 0.0);
  }

  // Fills in all of the rows' gradient but the terms of the listed keys.
  void Run() {
    if (pass_.rows == nullptr) return ToInputs();

    // The weighted inputs, the shared negatives' gradients, and for a cosine
    // the positives'. One more serves ToOwnNegatives for biases.
    const bool per_example = header_.negatives == Negatives::kPerExample;
    const size_t shared = per_example || count_ == 0 ? 0 : negatives_.size();
    const size_t own = similarity_.cosine ? positives_.keys.size() : 0;
    Gradient& rows = *pass_.rows;
    rows.origin = header_.origin;
    rows.cosine = similarity_.cosine;
    if (similarity_.bias) rows.temperature = similarity_.temperature;
    rows.vectors = Buffer<float>(
        (count_ + shared + own + (per_example && HasBiasTerms())) * dim_);
    rows.refs = Buffer<RowRef>(
        positives_.hard_total() +
        (per_example ? negatives_.size() + own_slopes_.size() : shared));
    rows.ref_terms = Buffer<Term>(rows.refs.size());
    ToInputs();
    ToListed(count_ + shared);
    per_example ? ToOwnNegatives() : ToSharedNegatives(shared);
  }

  // After Run: the positives get their terms by their keys, and the hardest
  // negatives by references, so that they are not counted.
  void NameListed() const {
    Gradient& rows = *pass_.rows;
    rows.SetPositives(positives_, listed_);
    size_t next = rows.refs.size() - positives_.hard_total();
    for (size_t i = 0; i < positives_.hard_counts.size(); ++i) {
      const size_t end = positives_.starts[i + 1];
      for (size_t p = end - positives_.hard_count(i); p < end; ++p) {
        rows.refs[next] = {Fingerprint(positives_.keys[p]), 0, 0};
        rows.ref_terms[next++] = listed_[p];
      }
    }
  }

  // After Run, with shared negatives: writes each row's gradient out.
  void WriteOut(absl::Span<float> to_listed,
                absl::Span<float> to_negatives) const {
    if (header_.negatives != Negatives::kShared ||
        to_listed.size() != positives_.lists.keys.size() * dim_ ||
        to_negatives.size() != negatives_.size() * dim_)
      RefuseForeignMemo();
    const auto write = [&](Term term, float* row) {
      simd::Scale(vector(term.vector), term.coefficient, dim_, row);
    };
    std::fill(to_listed.begin(), to_listed.end(), 0.0f);
    std::fill(to_negatives.begin(), to_negatives.end(), 0.0f);
    for (size_t p = 0; p < listed_.size(); ++p)
      write(listed_[p], &to_listed[positives_.sources[p] * dim_]);
    for (size_t i = 0; count_ > 0 && i < negatives_.size(); ++i)
      write(pass_.rows->ref_terms[i], &to_negatives[i * dim_]);
  }

 private:
  // Under a cosine, the coefficient of a negative's term is over its row's
  // norm. So its bias needs a term of its own.
  bool HasBiasTerms() const { return similarity_.cosine && similarity_.bias; }

  float* vector(size_t number) const {
    return pass_.rows->vectors.data() + number * dim_;
  }

  // Also writes the rows' first vectors: the scaled inputs times their weights.
  void ToInputs() const {
    if (count_ < positives_.examples())
      std::fill(pass_.input_gradients.begin(), pass_.input_gradients.end(),
                0.0f);
    std::vector<float> to_temperature(count_);
    threads_.For(count_, Grain(2 * dim_), [&](size_t begin, size_t end) {
      for (size_t i = begin; i < end; ++i) {
        const size_t at = positives_.unmasked[i] * dim_;
        const float* input = &pass_.inputs[at];
        float* gradient = &pass_.input_gradients[at];
        simd::Scale(&input_slopes_[i * dim_], weights_[i], dim_, gradient);
        to_temperature[i] = UnscaleGradient(input, dim_, similarity_, gradient);
        if (pass_.rows == nullptr) continue;
        ScaleRow(input, dim_, similarity_, vector(i));
        simd::Scale(vector(i), weights_[i], dim_, vector(i));
      }
    });
    pass_.temperature_gradient =
        std::accumulate(to_temperature.begin(), to_temperature.end(), 0.0);
  }

  void ToListed(int32_t first_vector) {
    listed_.reserve(positive_slopes_.size());
    for (int32_t i = 0; i < static_cast<int32_t>(count_); ++i) {
      for (float slope :
           positives_.Of(positives_.unmasked[i], positive_slopes_))
        listed_.push_back({i, slope});
    }
    if (!similarity_.cosine) return;
    threads_.For(
        listed_.size(), Grain(2 * dim_), [&](size_t begin, size_t end) {
          for (size_t p = begin; p < end; ++p) {
            float* own = vector(first_vector + p);
            std::copy_n(vector(listed_[p].vector), dim_, own);
            UnscaleGradient(&rows_[p * dim_], dim_, similarity_.OfRows(), own);
            listed_[p].vector = first_vector + p;
          }
        });
  }

  void ToSharedNegatives(size_t columns) const {
    if (columns == 0) return;
    std::copy_n(negatives_.begin(), columns, pass_.rows->refs.begin());
    for (size_t i = 0; i < columns; ++i)
      pass_.rows->ref_terms[i] = {static_cast<int32_t>(count_ + i), 1};
    const absl::Span<float> gradients(vector(count_), columns * dim_);
    if (header_.negatives == Negatives::kAllSummed)
      return simd::Scale(negative_slopes_.data(), weights_[0], gradients.size(),
                         gradients.data());

    const auto values =
        rows_.subspan(similarity_.cosine * positives_.keys.size() * dim_);
    if (header_.negatives == Negatives::kShared) {
      SharedNegativeGradients(header_, negative_slopes_.data(), vector(0),
                              count_, dim_, gradients.data(), threads_);
    } else {
      const Examples examples = {positives_,
                                 {pass_.inputs, dim_, similarity_, threads_}};
      const ScaledRows rows = examples.inputs.Match(values, threads_);
      const auto factor = [&](size_t i, simd::ExpSum) {
        return weights_[i] * negative_slopes_[i];
      };
      carls::Run({examples, places_, rows.span(), {}, gradients}, factor,
                 threads_);
    }
    if (similarity_.cosine)
      UnscaleGradients(values, dim_, similarity_.OfRows(), gradients, threads_);
  }

  void ToOwnNegatives() const {
    Gradient& rows = *pass_.rows;
    const size_t stride = header_.stride();
    const int32_t last = rows.vectors.size() / dim_ - 1;
    if (HasBiasTerms()) {
      for (size_t i = 0; i < count_; ++i) vector(i)[dim_ - 1] = 0;
      *std::fill_n(vector(last), dim_ - 1, 0.0f) = 1;
    }
    threads_.For(count_, Grain(8 * stride), [&](size_t begin, size_t end) {
      size_t term = begin * stride * (1 + similarity_.cosine + HasBiasTerms());
      for (size_t i = begin; i < end; ++i) {
        for (size_t slot = i * stride; slot < (i + 1) * stride; ++slot) {
          const auto add = [&](int32_t vector, float coefficient) {
            rows.refs[term] = negatives_[slot];
            rows.ref_terms[term++] = {vector, coefficient};
          };
          add(i, negative_slopes_[slot]);
          if (similarity_.cosine)
            add(Term::kOwnDirection, weights_[i] * own_slopes_[slot]);
          if (HasBiasTerms())
            add(last, weights_[i] * own_slopes_[negatives_.size() + slot]);
        }
      }
    });
  }

  const LossMemo::Contents memo_;
  const LossHeader& header_ = memo_.header;
  const Positives positives_;
  const size_t dim_;
  const size_t count_;  // Of unmasked examples.
  const Similarity similarity_;
  const Backward& pass_;
  const Threads& threads_;

  absl::Span<const float> input_slopes_, offset_slopes_, positive_slopes_,
      negative_slopes_, rows_, own_slopes_;
  absl::Span<const RowRef> negatives_;
  absl::Span<const RowId> places_;
  // The gradient by each unmasked example's loss.
  std::vector<float> weights_;
  // A term for each of Positives::keys.
  std::vector<Term> listed_;
};

}  // namespace

float SampledLossGradient(const TableOptions& options, const Backward& pass,
                          const Threads& threads) {
  LossGradient gradient(options, pass, threads);
  gradient.Run();
  if (pass.rows != nullptr) gradient.NameListed();
  return gradient.ToOffset();
}

float FetchedRowsGradient(const TableOptions& options, Backward pass,
                          absl::Span<float> to_listed_rows,
                          absl::Span<float> to_negative_rows,
                          const Threads& threads) {
  Gradient rows;
  pass.rows = &rows;
  LossGradient gradient(options, pass, threads);
  gradient.Run();
  gradient.WriteOut(to_listed_rows, to_negative_rows);
  return gradient.ToOffset();
}

}  // namespace carls
