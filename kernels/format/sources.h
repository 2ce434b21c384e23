// Where bytes come from and go to.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/cord.h"
#include "absl/types/span.h"
#include "kernels/base/failure.h"

namespace carls {

// Takes the next bytes. It is called by one thread at a time.
using ByteSink = absl::FunctionRef<void(absl::string_view)>;

class ByteSource {
 public:
  ByteSource(std::string name, uint64_t size, bool sequential = false)
      : name_(std::move(name)), size_(size), sequential_(sequential) {}
  virtual ~ByteSource() = default;

  // For error messages.
  const std::string& name() const { return name_; }
  uint64_t size() const { return size_; }
  // Whether it should be read once and in order, as an object store's file.
  bool IsSequential() const { return sequential_; }

  // Fills `out`, which ends within size(). Safe to call from many threads.
  virtual void Read(uint64_t offset, absl::Span<char> out) const = 0;
  // `most` bytes, or as many as follow `offset`.
  std::string ReadUpTo(uint64_t offset, uint64_t most) const;

  // Fails with DataLoss, and says how the bytes are damaged.
  template <class... Parts>
  [[noreturn]] void Reject(const Parts&... how) const {
    Fail(Code::kDataLoss, name_, " is not a whole saved table: ", how..., ".");
  }

 private:
  const std::string name_;
  const uint64_t size_;
  const bool sequential_;
};

void CopyBytes(const absl::Cord& from, void* to);

// A source whose Read is this function.
using ReadBytes = absl::AnyInvocable<void(uint64_t, absl::Span<char>) const>;
std::unique_ptr<ByteSource> MakeSource(std::string name, uint64_t size,
                                       bool sequential, ReadBytes read);

// A part of `whole`, which must outlive it.
std::unique_ptr<ByteSource> SliceOf(const ByteSource& whole, uint64_t begin,
                                    uint64_t size, std::string name);
std::unique_ptr<ByteSource> OpenCord(absl::Cord bytes, std::string name);
// The concatenation of `parts`, whose bytes must outlive it.
std::unique_ptr<ByteSource> OpenParts(
    const std::vector<absl::string_view>& parts, std::string name);
// There is at least one part.
std::unique_ptr<ByteSource> Concatenate(
    std::vector<std::unique_ptr<ByteSource>> parts, std::string name);
// A sequential source over one where each read is costly. It reads `inner` in
// large pages, each once as long as its own reader steps back by less than one.
std::unique_ptr<ByteSource> InPages(std::unique_ptr<ByteSource> inner);

}  // namespace carls
