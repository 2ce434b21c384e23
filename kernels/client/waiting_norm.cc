// The norm of a client's waiting gradients.

#include <cmath>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kernels/base/memory.h"
#include "kernels/client/client.h"
#include "kernels/simd/vectors.h"
#include "kernels/store/calls.h"
#include "kernels/writes/update.h"

namespace carls {
namespace {

double NormOfSum(absl::Span<const Gradient> gradients,
                 const TableOptions& options, Store& store,
                 const Threads& threads) {
  const size_t dim = options.width();
  // Numbers for fingerprints stand in for rows.
  absl::flat_hash_map<uint64_t, RowId> numbers;
  const auto number = [&](uint64_t fingerprint) {
    return numbers.try_emplace(fingerprint, numbers.size()).first->second;
  };
  // The terms that need their own row get a copy of it.
  absl::flat_hash_map<RowId, int32_t> copy_of;
  std::vector<RowRef> copied;
  std::vector<Term> own_terms;
  std::vector<RowId> own_rows;

  std::vector<PlacedTerms> terms;
  for (const Gradient& gradient : gradients) {
    const Keys keys = gradient.keys.keys();
    Buffer<RowId> keyed(keys.size()), others(gradient.refs.size());
    for (size_t i = 0; i < keyed.size(); ++i)
      keyed[i] = number(Fingerprint(keys[i]));
    for (size_t i = 0; i < others.size(); ++i) {
      const RowRef ref = gradient.refs[i];
      others[i] = ref.row == kNoRow ? kNoRow : number(ref.fingerprint);
      if (others[i] == kNoRow || gradient.ref_terms[i].vector >= 0) continue;
      const auto [copy, fresh] = copy_of.try_emplace(others[i], copied.size());
      if (fresh) copied.push_back(ref);
      own_terms.push_back({copy->second, gradient.ref_terms[i].coefficient});
      own_rows.push_back(std::exchange(others[i], kNoRow));
    }
    terms.push_back(
        {gradient.vectors.data(), gradient.key_terms, std::move(keyed)});
    terms.push_back(
        {gradient.vectors.data(), gradient.ref_terms, std::move(others)});
  }
  CheckMemory(4.0 * copied.size() * dim, "This norm");
  const Buffer<float> copies(copied.size() * dim);
  if (!copied.empty()) {
    store.Run(calls::Lookup{{}, Unknown::kMean, copies.span(), copied, true},
              threads);
    for (Term& term : own_terms) {
      float* row = &copies[term.vector * dim];
      if (options.bias) row[options.dim] = 0;  // It is no part of a direction.
      const double norm = std::sqrt(simd::WideDot(row, row, dim));
      if (norm > 0) term.coefficient /= norm;
    }
    terms.push_back(
        {copies.data(), own_terms, Buffer<RowId>::CopyOf(own_rows)});
  }
  return Update(nullptr, dim, numbers.size(), terms, threads).Norm();
}

}  // namespace

double Client::WaitingNorm(const Threads& threads,
                           std::optional<int64_t> optimizer) {
  double norm = 0;
  waiting_.Read(optimizer, [&](absl::Span<const Gradient> gradients) {
    norm = NormOfSum(gradients, options_, *store_, threads);
  });
  return norm;
}

}  // namespace carls
