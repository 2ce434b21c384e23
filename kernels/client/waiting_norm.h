#pragma once

#include "absl/status/statusor.h"
#include "kernels/base/threads.h"
#include "kernels/model/gradient.h"
#include "kernels/store/store.h"

namespace carls {

// The norm of the gradients summed by key, whether or not the key has a row.
absl::StatusOr<double> NormOfSum(absl::Span<const Gradient> gradients,
                                 size_t dim, Store& store,
                                 const Threads& threads);

}  // namespace carls
