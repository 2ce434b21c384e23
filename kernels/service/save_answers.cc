// The answers that stream a save.

#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/service/answers.h"
#include "kernels/table/limits.h"

namespace carls::answers {
namespace {

class CordSource : public ByteSource {
 public:
  CordSource(absl::Cord bytes, std::string name)
      : bytes_(std::move(bytes)), name_(std::move(name)) {}

  std::string name() const override { return name_; }
  uint64_t size() const override { return bytes_.size(); }
  absl::Status Read(uint64_t offset, absl::Span<char> out) const override {
    CopyBytes(bytes_.Subcord(offset, out.size()), out.data());
    return absl::OkStatus();
  }

 private:
  const absl::Cord bytes_;
  const std::string name_;
};

}  // namespace

absl::Status Save(const TableExchange& call) {
  absl::Cord piece;
  const auto send = [&](bool last) {
    return call.Send(call.NewReply().SetCord("data", std::exchange(piece, {})),
                     last);
  };
  CARLS_ASSIGN_OR_RETURN(const auto stamps,
                         ReadArray<int64_t>(call.request, "last_removals"));
  CARLS_RETURN_IF_ERROR(call.store.Save(
      {!call.request.Bool("manual"),
       std::string(call.request.Cord("waiting")),
       {stamps.begin(), stamps.end()}},
      [&](absl::string_view bytes) {
        piece.Append(CopyOf(bytes));
        return piece.size() < kPieceBytes ? absl::OkStatus() : send(false);
      },
      call.threads));
  return send(true);
}

absl::Status Restore(const TableExchange& call) {
  const int64_t size = call.request.Int("size");
  const std::string name = call.request.Bytes("source");
  CARLS_RETURN_IF_ERROR(CheckRange("size", size, 0, INT64_MAX));
  // The bytes, and then the rows that are made of them.
  CARLS_RETURN_IF_ERROR(
      CheckMemory(2.0 * size, absl::StrCat("Restoring ", name)));
  absl::Cord bytes = call.request.Cord("data");
  while (bytes.size() < static_cast<uint64_t>(size)) {
    CARLS_ASSIGN_OR_RETURN(const Proto request, call.Receive());
    bytes.Append(request.Cord("data"));
  }
  const CordSource source(std::move(bytes), name);
  return call.Write([&] {
    return call.store.Restore(source, call.request.Bool("optimizer_state"),
                              call.threads);
  });
}

}  // namespace carls::answers
