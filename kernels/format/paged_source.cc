#include "kernels/format/paged_source.h"

#include "absl/synchronization/mutex.h"
#include "kernels/base/memory.h"
#include "kernels/base/status.h"

namespace carls {
namespace {

class PagedSource : public FixedSource {
 public:
  explicit PagedSource(std::unique_ptr<ByteSource> inner)
      : FixedSource(inner->name(), inner->size(), /*sequential=*/true),
        inner_(std::move(inner)) {}

  absl::Status Read(uint64_t offset, absl::Span<char> out) const override {
    absl::MutexLock lock(mutex_);
    while (!out.empty()) {
      CARLS_ASSIGN_OR_RETURN(const auto page, Fetch(offset / kPageBytes));
      const auto bytes = page.subspan(offset % kPageBytes, out.size());
      std::copy(bytes.begin(), bytes.end(), out.begin());
      offset += bytes.size();
      out.remove_prefix(bytes.size());
    }
    return absl::OkStatus();
  }

 private:
  // Above the size of a saved table's block.
  static constexpr uint64_t kPageBytes = 4 << 20;

  struct Page {
    uint64_t number = UINT64_MAX;
    Buffer<char> bytes;
  };

  absl::StatusOr<absl::Span<char>> Fetch(uint64_t number) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Page& page = pages_[number % 2];
    if (page.number != number) {
      const uint64_t start = number * kPageBytes;
      Buffer<char> bytes(std::min(kPageBytes, size() - start));
      CARLS_RETURN_IF_ERROR(inner_->Read(start, bytes.span()));
      page = {number, std::move(bytes)};
    }
    return page.bytes.span();
  }

  const std::unique_ptr<ByteSource> inner_;
  mutable absl::Mutex mutex_;
  mutable Page pages_[2] ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<ByteSource> InPages(std::unique_ptr<ByteSource> inner) {
  return std::make_unique<PagedSource>(std::move(inner));
}

}  // namespace carls
