#include "kernels/search/coded_rows.h"

#include <algorithm>

#include "kernels/base/memory.h"
#include "kernels/base/status.h"
#include "kernels/rows/row_storage.h"

namespace carls {

using simd::kBlockRows;
static_assert(kBlockRows == 16, "A block's stale rows are a uint16_t.");

void CodedRows::Observe(const Rows& rows, const ChangeSet& changes) {
  if (changes.replaced || changes.shrunk) {
    coded_ = marks_ = 0;
    blocks_.ShrinkTo(0);
    stale_by_block_ = std::vector<uint16_t>();
  }
  coded_ = std::min(coded_, rows.size());
  if (coded_ == 0) return;
  const auto mark = [this](RowId row) {
    if (row == kNoRow || row >= coded_) return;
    stale_by_block_[row / kBlockRows] |= 1 << row % kBlockRows;
    ++marks_;
  };
  for (absl::Span<const RowId> list : changes.rewritten)
    std::for_each(list.begin(), list.end(), mark);
  for (const RemovedRow& removed : changes.removed) mark(removed.row);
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
                    rows.storage().Prefetch(stale[i + 2]);
                  simd::EncodeRow(
                      RowStorage::Reader(rows.storage()).Row(stale[i]), dim,
                      stale[i] % kBlockRows, blocks_[stale[i] / kBlockRows]);
                }
                std::fill_n(stale_by_block_.begin() + begin, end - begin, 0);
              });
  coded_ = size;
  marks_ = 0;
  return absl::OkStatus();
}

}  // namespace carls
