#include "kernels/loss/loss_gradient.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels/base/limits.h"
#include "kernels/base/memory.h"
#include "kernels/base/status.h"
#include "kernels/loss/losses.h"
#include "kernels/loss/shared_loss.h"
#include "kernels/model/keys.h"
#include "kernels/model/packed_arrays.h"
#include "kernels/model/positives.h"
#include "kernels/model/similarity.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

class LossGradient {
 public:
  LossGradient(const LossMemo::Contents& memo, const TableOptions& options,
               const Backward& pass, const Threads& threads)
      : header_(memo.header),
        lists_(memo.keys.lists()),
        padding_(options.padding_key),
        positives_(lists_, padding_),
        dim_(options.dim),
        count_(positives_.unmasked.size()),
        similarity_{header_.cosine != 0, header_.temperature},
        pass_(pass),
        threads_(threads) {
    std::tie(input_slopes_, offset_slopes_, positive_slopes_, negative_slopes_,
             negatives_, rows_, own_slopes_) = memo.arrays;
  }

  // Whether the memo is that of a forward pass with these shapes.
  bool Fits() const {
    const size_t own = positives_.keys.size();
    const size_t rows = own + (header_.shared ? negatives_.size() : 0);
    return pass_.inputs.size() == positives_.examples() * dim_ &&
           input_slopes_.size() == count_ * dim_ &&
           offset_slopes_.size() == count_ && positive_slopes_.size() == own &&
           header_.stride <= kMaxBatch &&
           negative_slopes_.size() == count_ * header_.stride &&
           (header_.shared ? header_.stride == SharedStride(negatives_.size())
                           : negatives_.size() == negative_slopes_.size()) &&
           rows_.size() == (similarity_.cosine ? rows * dim_ : 0) &&
           own_slopes_.size() == (similarity_.cosine && !header_.shared
                                      ? negatives_.size()
                                      : 0) &&
           pass_.upstream.size() == (header_.reduction == Reduction::kNone
                                         ? positives_.examples()
                                         : 1);
  }

  void Run(float& offset_gradient) {
    weights_.resize(count_);
    for (size_t i = 0; i < count_; ++i) {
      weights_[i] = pass_.upstream[header_.reduction == Reduction::kNone
                                       ? positives_.unmasked[i]
                                       : 0] /
                    Divisor(header_.reduction, positives_);
    }
    offset_gradient = std::inner_product(weights_.begin(), weights_.end(),
                                         offset_slopes_.begin(), 0.0);
    if (pass_.rows == nullptr) return ToInputs(nullptr);

    // The weighted inputs, the shared negatives' gradients, and for a cosine
    // the positives'.
    const size_t shared = header_.shared && count_ > 0 ? negatives_.size() : 0;
    const size_t own = similarity_.cosine ? positives_.keys.size() : 0;
    pass_.rows->origin = header_.origin;
    pass_.rows->vectors = Buffer<float>((count_ + shared + own) * dim_);
    ToInputs(vector(0));
    ToPositives(count_ + shared);
    header_.shared ? ToSharedNegatives(shared) : ToOwnNegatives();
  }

 private:
  float* vector(size_t number) const {
    return pass_.rows->vectors.data() + number * dim_;
  }

  // Also writes the scaled inputs times their weights, unless `weighted` is
  // null.
  void ToInputs(float* weighted) const {
    if (count_ < positives_.examples())
      std::fill(pass_.input_gradients.begin(), pass_.input_gradients.end(),
                0.0f);
    std::vector<float> to_temperature(count_);
    threads_.For(count_, Grain(2 * dim_), [&](size_t begin, size_t end) {
      const Buffer<float> copy(dim_);
      for (size_t i = begin; i < end; ++i) {
        const size_t at = positives_.unmasked[i] * dim_;
        const float* input = &pass_.inputs[at];
        if (!similarity_.IsPlain())
          ScaleRow(input, dim_, similarity_, copy.data());
        const float* scaled = similarity_.IsPlain() ? input : copy.data();
        float* gradient = &pass_.input_gradients[at];
        simd::Scale(&input_slopes_[i * dim_], weights_[i], dim_, gradient);
        to_temperature[i] =
            UnscaleInputGradient(input, scaled, dim_, similarity_, gradient);
        if (weighted)
          simd::Scale(scaled, weights_[i], dim_, weighted + i * dim_);
      }
    });
    pass_.temperature_gradient =
        std::accumulate(to_temperature.begin(), to_temperature.end(), 0.0);
  }

  void ToPositives(int32_t first_vector) const {
    std::vector<Term> terms;
    terms.reserve(positive_slopes_.size());
    for (int32_t i = 0; i < static_cast<int32_t>(count_); ++i) {
      const size_t example = positives_.unmasked[i];
      for (float slope : positive_slopes_.subspan(positives_.starts[example],
                                                  positives_.count(example)))
        terms.push_back({i, slope});
    }
    threads_.For(similarity_.cosine ? terms.size() : 0, Grain(2 * dim_),
                 [&](size_t begin, size_t end) {
                   for (size_t p = begin; p < end; ++p) {
                     float* own = vector(first_vector + p);
                     std::copy_n(vector(terms[p].vector), dim_, own);
                     UnscaleGradient(&rows_[p * dim_], dim_,
                                     similarity_.OfRows(), own);
                     terms[p].vector = first_vector + p;
                   }
                 });
    pass_.rows->SetPositives(lists_, padding_, positives_, terms);
  }

  void ToSharedNegatives(size_t columns) const {
    Gradient& rows = *pass_.rows;
    SharedNegativeGradients(negative_slopes_.data(), columns, vector(0), count_,
                            dim_, vector(count_), threads_);
    threads_.For(similarity_.cosine ? columns : 0, Grain(2 * dim_),
                 [&](size_t begin, size_t end) {
                   for (size_t i = begin; i < end; ++i)
                     UnscaleGradient(
                         &rows_[(positives_.keys.size() + i) * dim_], dim_,
                         similarity_.OfRows(), vector(count_ + i));
                 });
    rows.refs = Buffer<RowRef>::CopyOf(negatives_.first(columns));
    rows.ref_terms = Buffer<Term>(columns);
    for (size_t i = 0; i < columns; ++i)
      rows.ref_terms[i] = {static_cast<int32_t>(count_ + i), 1};
  }

  void ToOwnNegatives() const {
    Gradient& rows = *pass_.rows;
    rows.refs = Buffer<RowRef>(negatives_.size() + own_slopes_.size());
    rows.ref_terms = Buffer<Term>(rows.refs.size());
    const size_t stride = header_.stride;
    threads_.For(count_, Grain(8 * stride), [&](size_t begin, size_t end) {
      size_t term = begin * stride * (similarity_.cosine ? 2 : 1);
      for (size_t i = begin; i < end; ++i) {
        for (size_t slot = i * stride; slot < (i + 1) * stride; ++slot) {
          rows.refs[term] = negatives_[slot];
          rows.ref_terms[term++] = {static_cast<int32_t>(i),
                                    negative_slopes_[slot]};
          if (!similarity_.cosine) continue;
          rows.refs[term] = negatives_[slot];
          rows.ref_terms[term++] = {Term::kOwnDirection,
                                    weights_[i] * own_slopes_[slot]};
        }
      }
    });
  }

  const LossHeader header_;
  const KeyLists lists_;
  const Key padding_;
  const Positives positives_;
  const size_t dim_;
  const size_t count_;  // Of unmasked examples.
  const Similarity similarity_;
  const Backward& pass_;
  const Threads& threads_;

  absl::Span<const float> input_slopes_, offset_slopes_, positive_slopes_,
      negative_slopes_, rows_, own_slopes_;
  absl::Span<const RowRef> negatives_;
  // The gradient by each unmasked example's loss.
  std::vector<float> weights_;
};

}  // namespace

absl::Status SampledLossGradient(const TableOptions& options,
                                 const Backward& pass, float& offset_gradient,
                                 const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(const auto memo,
                         LossMemo::Open(pass.memo, options.key_type));
  LossGradient gradient(memo, options, pass, threads);
  if (!gradient.Fits()) return ForeignMemoError();
  gradient.Run(offset_gradient);
  return absl::OkStatus();
}

}  // namespace carls
