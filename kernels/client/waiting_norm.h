#ifndef CARLS_KERNELS_CLIENT_WAITING_NORM_H_
#define CARLS_KERNELS_CLIENT_WAITING_NORM_H_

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

#endif  // CARLS_KERNELS_CLIENT_WAITING_NORM_H_
