#ifndef CARLS_KERNELS_TABLE_SEARCH_H_
#define CARLS_KERNELS_TABLE_SEARCH_H_

#include "absl/status/status.h"
#include "kernels/table/coded_rows.h"
#include "kernels/table/options.h"
#include "kernels/table/rows.h"
#include "kernels/table/store.h"

namespace carls {

// Store::Search, for finite queries. Exact: a screen only rules out rows that
// cannot win, and the rest are scored from the stored floats.
absl::Status Search(const Rows& rows, CodedRows& coded,
                    const TableOptions& options, const SearchRequest& request,
                    KeySink keys, absl::Span<float> scores,
                    const Threads& threads);

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_SEARCH_H_
