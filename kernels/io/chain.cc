#include "kernels/io/chain.h"

#include <utility>

#include "absl/synchronization/mutex.h"
#include "kernels/base/status.h"
#include "kernels/io/files.h"

namespace carls {
namespace {

// The file of a chain that was read last.
struct OpenLink {
  absl::Mutex mutex;
  std::shared_ptr<ByteSource> file;
};

class LinkSource : public ByteSource {
 public:
  LinkSource(const ByteSource& file, std::shared_ptr<OpenLink> open)
      : path_(file.name()),
        size_(file.size()),
        is_sequential_(file.IsSequential()),
        open_(std::move(open)) {}

  std::string name() const override { return path_; }
  uint64_t size() const override { return size_; }
  bool IsSequential() const override { return is_sequential_; }

  absl::Status Read(uint64_t offset, absl::Span<char> out) const override {
    absl::ReleasableMutexLock lock(open_->mutex);
    if (open_->file == nullptr || open_->file->name() != path_) {
      CARLS_ASSIGN_OR_RETURN(open_->file, OpenFile(path_));
    }
    const std::shared_ptr<ByteSource> file = open_->file;
    lock.Release();
    if (file->size() != size_) return Damaged("it changed while it was read");
    return file->Read(offset, out);
  }

 private:
  const std::string path_;
  const uint64_t size_;
  const bool is_sequential_;
  const std::shared_ptr<OpenLink> open_;
};

}  // namespace

absl::StatusOr<Chain> OpenChain(const std::vector<std::string>& paths) {
  if (paths.empty())
    return absl::DataLossError("A shard of this version has no file.");
  const auto open = std::make_shared<OpenLink>();
  std::vector<std::unique_ptr<ByteSource>> parts;
  Chain chain;
  for (const std::string& path : paths) {
    CARLS_ASSIGN_OR_RETURN(const auto file, OpenFile(path));
    parts.push_back(std::make_unique<LinkSource>(*file, open));
    chain.links.push_back({path, file->size()});
  }
  chain.source = Concatenate(std::move(parts), paths.back());
  return chain;
}

}  // namespace carls
