#pragma once

#include "kernels/base/threads.h"
#include "kernels/model/options.h"
#include "kernels/model/positives.h"

namespace carls {

// Adds coefficient · vectors[vector] to one row's gradient.
struct Term {
  // In place of a vector, for a negative: its own row over its norm, as it is
  // when the step is applied. The gradient of a cosine holds that, and so needs
  // no copy of the row.
  static constexpr int32_t kOwnDirection = -2;
  // The row itself. Only files of earlier releases have this, and their readers
  // call ConvertOwnRows.
  static constexpr int32_t kOwnRow = -1;

  int32_t vector;
  float coefficient;
};

// What a gradient knows of its forward pass.
struct Origin {
  // Counts a table's forward passes. A step sums its gradients in this order,
  // and not in the order in which threads happen to deliver them.
  int64_t pass_number = 0;
  // The store's LastRemoval after it. By default no removal came later.
  int64_t last_removal = INT64_MAX;
};

// Who delivers a gradient. What is not known is 0.
struct Sender {
  // The thread that asked for the backward pass.
  int64_t thread = 0;
  // The layer that it came through, whose optimizer may step it.
  int64_t owner = 0;
};

// What one operation's backward pass contributes to a step. Many terms may
// share a vector, so B × S slots cost B vectors and B × S coefficients.
struct Gradient {
  Origin origin;
  Sender sender;
  // Unless it is 0, the number of the round in which all replicas got this.
  int64_t round = 0;
  // Whether its loss scored by the cosine or by the dot product, if it scored
  // at all. Once applied, that is the table's similarity.
  std::optional<bool> cosine;
  std::optional<float> temperature;  // The same, if the table has biases.
  // Row-major, with the table's width.
  Buffer<float> vectors;

  // A term for each key, none of them padding. With `counted`, each counts its
  // key and creates the row if need be.
  OwnedKeys keys;
  std::vector<Term> key_terms;
  bool counted = true;
  // What the forward pass found, if anything. It neither travels nor is saved.
  KnownRows known;

  // A term for each negative. It is dropped if it has no row, or that has gone.
  Buffer<RowRef> refs;
  Buffer<Term> ref_terms;

  // Set by Measure: no row receives a value of larger magnitude. It is finite
  // only if all vectors and coefficients are.
  double bound = 0;

  // Of a measured gradient, which stays so.
  void Scale(float factor, const Threads& threads);
  // Drops the terms of the keys whose fingerprint is not `wanted`.
  void Keep(absl::FunctionRef<bool(uint64_t)> wanted);
  // About the memory that it holds.
  size_t bytes() const {
    return sizeof(float) * vectors.size() +
           32 * (key_terms.size() + refs.size());
  }
  void Measure(const Threads& threads);
  // Of a measured gradient. The error says that its step is discarded.
  void CheckFinite(absl::string_view table_name) const;

  // For a gradient from a file or a client: whether a store could apply it.
  // Also measures it.
  void CheckAndMeasure(const TableOptions& options, const Threads& threads);

  // Fills `keys` and `key_terms` with each listed key but padding and the
  // hardest negatives. The first occurrence of positives.keys[i] in its list
  // gets terms[i]; a repeat is counted and adds nothing.
  void SetPositives(const Positives& positives, absl::Span<const Term> terms);
};

// What a save holds of the Client that asked for it.
struct ClientState {
  bool auto_apply = true;
  // From PackGradients.
  std::string waiting;
  // Each of those gradients' Origin::last_removal. A save does not hold them.
  std::vector<int64_t> last_removals = {};
};

// The bytes that a save holds, as docs/file-format.md defines them. Unpacked
// gradients are measured, and come before those of any forward pass.
std::string PackGradients(absl::Span<const Gradient> gradients);
std::vector<Gradient> UnpackGradients(absl::string_view bytes,
                                      const TableOptions& options,
                                      const Threads& threads);

}  // namespace carls
