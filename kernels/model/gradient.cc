#include "kernels/model/gradient.h"

#include "kernels/simd/vectors.h"

namespace carls {
namespace {

// Of the terms with a vector, or else of the others.
template <bool kWithVector>
double SumOfMagnitudes(absl::Span<const Term> terms) {
  const auto magnitude = [](Term term) {
    return (term.vector >= 0) == kWithVector ? std::abs(term.coefficient) : 0;
  };
  return std::transform_reduce(terms.begin(), terms.end(), 0.0,
                               std::plus<double>(), magnitude);
}

void CheckTerms(absl::Span<const Term> terms, int32_t least, int64_t vectors) {
  for (Term term : terms) {
    if (term.vector < least || term.vector >= vectors)
      CheckRange("A term's vector", term.vector, least, vectors - 1);
  }
}

struct PackedSizes {
  uint32_t counted;
  // 0 for none, 1 for the dot product, 2 for the cosine. 4 more if a
  // temperature follows.
  uint32_t similarity;
  uint64_t floats;
  uint64_t keys;
  uint64_t key_bytes;
  uint64_t refs;
};

constexpr char kImpossibleSizes[] = "Their sizes do not fit.";

// Takes `count` elements off the front of `bytes`.
template <class T>
Buffer<T> Take(absl::string_view& bytes, uint64_t count) {
  if (count > bytes.size() / sizeof(T)) Refuse(kImpossibleSizes);
  Buffer<T> array(count);
  std::copy_n(bytes.data(), array.size() * sizeof(T),
              reinterpret_cast<char*>(array.data()));
  bytes.remove_prefix(array.size() * sizeof(T));
  return array;
}

}  // namespace

void Gradient::Scale(float factor, const Threads& threads) {
  if (factor == 1) return;
  simd::Scale(vectors.data(), factor, vectors.size(), vectors.data());
  for (Term& term : ref_terms) {
    if (term.vector < 0) term.coefficient *= factor;
  }
  Measure(threads);
}

void Gradient::Keep(absl::FunctionRef<bool(uint64_t)> wanted) {
  std::vector<Key> kept;
  for (size_t i = 0; i < key_terms.size(); ++i) {
    if (!wanted(Fingerprint(keys.keys()[i]))) continue;
    key_terms[kept.size()] = key_terms[i];
    kept.push_back(keys.keys()[i]);
  }
  key_terms.resize(kept.size());
  keys = OwnedKeys(kept);
  known = {};
  for (RowRef& ref : refs) {
    if (!wanted(ref.fingerprint)) ref = kNoRowRef;
  }
}

void Gradient::Measure(const Threads& threads) {
  constexpr size_t kGrain = 1 << 18;
  std::vector<float> largest(CeilDiv(vectors.size(), kGrain));
  threads.For(vectors.size(), kGrain, [&](size_t begin, size_t end) {
    largest[begin / kGrain] = simd::MaxAbs(&vectors[begin], end - begin);
  });
  const double coefficients =
      SumOfMagnitudes<true>(key_terms) + SumOfMagnitudes<true>(ref_terms);
  bound = coefficients * simd::MaxAbs(largest.data(), largest.size()) +
          SumOfMagnitudes<false>(ref_terms);
}

void Gradient::CheckFinite(absl::string_view table_name) const {
  if (std::isfinite(bound)) return;
  Refuse("The gradient of table \"", table_name, "\" is not finite: it holds ",
         std::isnan(bound) ? "NaN" : "infinity",
         ". The whole step was discarded, and the table is as it was.");
}

void Gradient::SetPositives(const Positives& positives,
                            absl::Span<const Term> terms) {
  const KeyLists lists = positives.lists;
  std::vector<Key> listed;
  listed.reserve(lists.keys.size());
  key_terms.reserve(lists.keys.size());
  for (size_t example : positives.unmasked) {
    int32_t next = positives.starts[example];
    const int64_t end = lists.starts[example + 1] - positives.hardest;
    for (int64_t i = lists.starts[example]; i < end; ++i) {
      if (lists.keys[i] == positives.padding) continue;
      const bool first =
          next < positives.starts[example + 1] && positives.sources[next] == i;
      listed.push_back(lists.keys[i]);
      key_terms.push_back(first ? terms[next++] : Term{0, 0});
    }
  }
  keys = OwnedKeys(listed);
}

void Gradient::CheckAndMeasure(const TableOptions& options,
                               const Threads& threads) {
  const int64_t count = vectors.size() / options.width();
  CheckTerms(key_terms, 0, count);
  CheckTerms(ref_terms, Term::kOwnDirection, count);
  CheckPositive("temperature", temperature.value_or(1));
  if (const Keys all = keys.keys();
      std::find(all.begin(), all.end(), options.padding_key) != all.end())
    Refuse("A gradient's keys hold the padding key.");
  Measure(threads);
  CheckFinite(options.name);
}

std::string PackGradients(absl::Span<const Gradient> gradients) {
  std::string bytes;
  for (const Gradient& gradient : gradients) {
    const auto [lengths, keys] = JoinedKeys(gradient.keys.keys());
    std::vector<RowRef> refs(gradient.refs.begin(), gradient.refs.end());
    for (RowRef& ref : refs) ref.numbering = 0;
    const PackedSizes sizes = {gradient.counted,
                               (gradient.cosine ? 1u + *gradient.cosine : 0) +
                                   (gradient.temperature ? 4 : 0),
                               gradient.vectors.size(),
                               lengths.size(),
                               keys.size(),
                               refs.size()};
    absl::StrAppend(&bytes, BytesOf(&sizes),
                    gradient.temperature ? BytesOf(&*gradient.temperature) : "",
                    BytesIn(gradient.vectors), BytesIn(lengths), BytesIn(keys),
                    BytesIn(gradient.key_terms), BytesIn(refs),
                    BytesIn(gradient.ref_terms));
  }
  return bytes;
}

std::vector<Gradient> UnpackGradients(absl::string_view bytes,
                                      const TableOptions& options,
                                      const Threads& threads) {
  std::vector<Gradient> gradients;
  while (!bytes.empty()) {
    const PackedSizes sizes = Take<PackedSizes>(bytes, 1)[0];
    Gradient& gradient = gradients.emplace_back();
    gradient.origin.pass_number = -1;
    gradient.counted = sizes.counted != 0;
    if (const int kind = sizes.similarity % 4) gradient.cosine = kind == 2;
    for (float own : Take<float>(bytes, sizes.similarity / 4))
      gradient.temperature = own;
    gradient.vectors = Take<float>(bytes, sizes.floats);
    const auto lengths = Take<uint32_t>(bytes, sizes.keys);
    auto key_bytes = Take<char>(bytes, sizes.key_bytes);
    const auto key_terms = Take<Term>(bytes, sizes.keys);
    gradient.refs = Take<RowRef>(bytes, sizes.refs);
    gradient.ref_terms = Take<Term>(bytes, sizes.refs);
    std::vector<Key> keys;
    if (!SplitKeys(BytesIn(key_bytes), lengths, options.key_type, keys))
      Refuse(kImpossibleSizes);
    gradient.keys = OwnedKeys(std::move(key_bytes), std::move(keys));
    gradient.key_terms.assign(key_terms.begin(), key_terms.end());
    gradient.CheckAndMeasure(options, threads);
  }
  return gradients;
}

}  // namespace carls
