#include "kernels/format/sources.h"

#include "absl/synchronization/mutex.h"
#include "kernels/base/memory.h"

namespace carls {
namespace {

class FunctionSource : public ByteSource {
 public:
  FunctionSource(std::string name, uint64_t size, bool sequential,
                 ReadBytes read)
      : ByteSource(std::move(name), size, sequential), read_(std::move(read)) {}

  void Read(uint64_t offset, absl::Span<char> out) const override {
    read_(offset, out);
  }

 private:
  const ReadBytes read_;
};

class PagedSource : public ByteSource {
 public:
  explicit PagedSource(std::unique_ptr<ByteSource> inner)
      : ByteSource(inner->name(), inner->size(), /*sequential=*/true),
        inner_(std::move(inner)) {}

  void Read(uint64_t offset, absl::Span<char> out) const override {
    absl::MutexLock lock(mutex_);
    while (!out.empty()) {
      const auto page = Fetch(offset / kPageBytes);
      const auto bytes = page.subspan(offset % kPageBytes, out.size());
      std::copy(bytes.begin(), bytes.end(), out.begin());
      offset += bytes.size();
      out.remove_prefix(bytes.size());
    }
  }

 private:
  // Above the size of a saved table's block.
  static constexpr uint64_t kPageBytes = 4 << 20;

  struct Page {
    uint64_t number = UINT64_MAX;
    Buffer<char> bytes;
  };

  absl::Span<char> Fetch(uint64_t number) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Page& page = pages_[number % 2];
    if (page.number != number) {
      const uint64_t start = number * kPageBytes;
      Buffer<char> bytes(std::min(kPageBytes, size() - start));
      inner_->Read(start, bytes.span());
      page = {number, std::move(bytes)};
    }
    return page.bytes.span();
  }

  const std::unique_ptr<ByteSource> inner_;
  mutable absl::Mutex mutex_;
  mutable Page pages_[2] ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::string ByteSource::ReadUpTo(uint64_t offset, uint64_t most) const {
  if (offset >= size()) return "";
  std::string bytes(std::min(most, size() - offset), 0);
  Read(offset, absl::MakeSpan(bytes));
  return bytes;
}

void CopyBytes(const absl::Cord& from, void* to) {
  char* next = static_cast<char*>(to);
  for (absl::string_view chunk : from.Chunks())
    next = std::copy(chunk.begin(), chunk.end(), next);
}

std::unique_ptr<ByteSource> MakeSource(std::string name, uint64_t size,
                                       bool sequential, ReadBytes read) {
  return std::make_unique<FunctionSource>(name, size, sequential,
                                          std::move(read));
}

std::unique_ptr<ByteSource> SliceOf(const ByteSource& whole, uint64_t begin,
                                    uint64_t size, std::string name) {
  return MakeSource(name, size, whole.IsSequential(),
                    [&whole, begin](uint64_t offset, absl::Span<char> out) {
                      whole.Read(begin + offset, out);
                    });
}

std::unique_ptr<ByteSource> OpenCord(absl::Cord bytes, std::string name) {
  const auto read = [bytes](uint64_t offset, absl::Span<char> out) {
    CopyBytes(bytes.Subcord(offset, out.size()), out.data());
  };
  return MakeSource(name, bytes.size(), false, read);
}

std::unique_ptr<ByteSource> OpenParts(
    const std::vector<absl::string_view>& parts, std::string name) {
  absl::Cord all;
  for (absl::string_view part : parts)
    all.Append(absl::MakeCordFromExternal(part, [] {}));
  return OpenCord(std::move(all), std::move(name));
}

std::unique_ptr<ByteSource> Concatenate(
    std::vector<std::unique_ptr<ByteSource>> parts, std::string name) {
  std::vector<uint64_t> starts = {0};
  for (const auto& part : parts) starts.push_back(starts.back() + part->size());
  const bool sequential = parts[0]->IsSequential();
  auto read = [starts, parts = std::move(parts)](uint64_t offset,
                                                 absl::Span<char> out) {
    size_t part = std::upper_bound(starts.begin(), starts.end(), offset) -
                  starts.begin() - 1;
    for (; !out.empty(); offset = starts[++part]) {
      const auto own = out.subspan(0, starts[part + 1] - offset);
      parts[part]->Read(offset - starts[part], own);
      out.remove_prefix(own.size());
    }
  };
  return MakeSource(name, starts.back(), sequential, std::move(read));
}

std::unique_ptr<ByteSource> InPages(std::unique_ptr<ByteSource> inner) {
  return std::make_unique<PagedSource>(std::move(inner));
}

}  // namespace carls
