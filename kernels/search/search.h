#ifndef CARLS_KERNELS_SEARCH_SEARCH_H_
#define CARLS_KERNELS_SEARCH_SEARCH_H_

#include "absl/status/status.h"
#include "kernels/base/threads.h"
#include "kernels/model/keys.h"
#include "kernels/model/options.h"
#include "kernels/model/search_request.h"
#include "kernels/rows/rows.h"
#include "kernels/search/coded_rows.h"

namespace carls {

// calls::Search, for finite queries. Exact: a screen only rules out rows that
// cannot win, and the rest are scored from the stored floats.
absl::Status Search(const Rows& rows, CodedRows& coded,
                    const TableOptions& options, const SearchRequest& request,
                    const KeySink& keys, absl::Span<float> scores,
                    const Threads& threads);

}  // namespace carls

#endif  // CARLS_KERNELS_SEARCH_SEARCH_H_
