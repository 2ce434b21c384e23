#include "kernels/table/coded_rows.h"

#include <algorithm>

#include "kernels/simd/prefetch.h"
#include "kernels/table/status.h"

namespace carls {

using simd::kBlockRows;
static_assert(kBlockRows == 16, "A block's stale rows are a uint16_t.");

void CodedRows::MarkStale(const Rows& rows, absl::Span<const RowId> changed) {
  coded_ = std::min(coded_, rows.size());
  if (coded_ == 0) return;
  for (RowId row : changed) {
    if (row == kNoRow || row >= coded_) continue;
    stale_by_block_[row / kBlockRows] |= 1 << row % kBlockRows;
    ++marks_;
  }
}

absl::Status CodedRows::Refresh(const Rows& rows, const Threads& threads) {
  absl::MutexLock lock(refresh_mutex_);
  const size_t size = rows.size();
  const size_t dim = rows.dim();
  const size_t added = size - coded_;
  if (marks_ + added == 0) return absl::OkStatus();
  CARLS_RETURN_IF_ERROR(CheckGrowth(added / kBlockRows * simd::BlockBytes(dim),
                                    "Searching this table"));
  const size_t block_count = CeilDiv(size, kBlockRows);
  blocks_.Reserve(RoundUp(size, simd::kStripRows) / kBlockRows);
  stale_by_block_.resize(block_count);
  for (size_t row = coded_; row < size; ++row) {
    stale_by_block_[row / kBlockRows] |= 1 << row % kBlockRows;
  }

  const size_t tasks = CeilDiv(std::min(size, marks_ + added), Grain(4 * dim));
  threads.For(block_count, CeilDiv(block_count + 1, tasks + 1),
              [&](size_t begin, size_t end) {
                std::vector<RowId> stale;
                for (size_t block = begin; block < end; ++block) {
                  for (unsigned bits = stale_by_block_[block]; bits != 0;
                       bits &= bits - 1) {
                    const size_t row = block * kBlockRows + __builtin_ctz(bits);
                    if (row < size) stale.push_back(row);
                  }
                }
                for (size_t i = 0; i < stale.size(); ++i) {
                  if (i + 2 < stale.size())
                    simd::PrefetchRow(rows.values(stale[i + 2]), dim);
                  simd::EncodeRow(rows.values(stale[i]), dim,
                                  stale[i] % kBlockRows,
                                  blocks_[stale[i] / kBlockRows]);
                }
                std::fill_n(stale_by_block_.begin() + begin, end - begin, 0);
              });
  coded_ = size;
  marks_ = 0;
  return absl::OkStatus();
}

}  // namespace carls
