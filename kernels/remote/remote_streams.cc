// RemoteStore's calls of several requests, or of several replies.

#include "kernels/remote/remote_store.h"

#include <algorithm>
#include <utility>

#include "kernels/base/limits.h"

namespace carls {

void RemoteStore::SendSteps(const Threads& threads, StepReport* report) {
  const auto take = [&](pb::ApplyReply& reply) {
    Codec codec(Codec::Mode::kRead, options_);
    if (report != nullptr) Carry(codec, *report, reply);
  };
  absl::Status refusal;
  while (!unanswered_steps_.empty()) {
    const auto& requests = unanswered_steps_.front().requests;
    const auto send = [&](auto& stream) { SendAll(requests, stream); };
    const absl::Status status =
        StatusOf([&] { Ask<calls::Apply>(send, take, threads); });
    refusal.Update(status);
    if (IsUnanswered(status)) {
      has_unanswered_steps_ = true;
      break;
    }
    EndStep(status);
  }
  Raise(refusal);
}

void RemoteStore::EndStep(const absl::Status& answer) {
  if (answer.ok())
    acknowledged_ =
        std::max<int64_t>(acknowledged_, unanswered_steps_.front().sequence);
  unanswered_steps_.pop_front();
  ++ended_steps_;
  if (unanswered_steps_.empty()) has_unanswered_steps_ = false;
}

void RemoteStore::Do(calls::Apply& step, const Threads& threads) {
  absl::MutexLock lock(write_mutex_);
  pb::ApplyRequest request = {NewHeader()};
  if (step.group != 0) {
    request.header.client = step.group;
    request.header.acknowledged = 0;
  }
  request.header.sequence =
      step.group != 0 ? step.gradients.back().round : ++sequence_;
  request.count = step.gradients.size();
  request.scale = step.scale;
  request.rate_factor = step.rate_factor;
  request.decay = step.decay;
  request.report = step.report != nullptr;
  Codec codec(Codec::Mode::kWrite, options_);
  std::vector<absl::Cord> requests;
  for (Gradient& gradient : step.gradients) {
    if (step.group != 0) request.sequence = gradient.round;
    Carry(codec, gradient, request);
    requests.push_back(Serialize(std::exchange(request, {})));
  }
  unanswered_steps_.push_back(
      {std::move(requests), step.group != 0 ? 0 : sequence_});
  if (!step.may_wait || step.report != nullptr)
    return SendSteps(threads, step.report);
  has_unanswered_steps_ = true;
}

void RemoteStore::Do(calls::Export& call, const Threads& threads) {
  float* values = nullptr;
  int64_t total = -1, done = 0;
  std::vector<std::string> tags;
  call.tag_starts = {0};
  const auto take = [&](pb::Rows& reply) {
    if (total < 0) {
      CheckRange("total_rows", total = reply.total_rows, 0, kMaxRows);
      values = call.allocate(total);
      call.counts.resize(call.with_counts ? total : 0);
    }
    Codec codec(Codec::Mode::kRead, options_);
    Keys keys;
    codec.KeyArray(reply.keys, keys);
    CheckRange("The number of rows sent", done + keys.size(), 0, total);
    const size_t width = codec.width(call.with_counts);
    absl::Span<float> room(values + done * width, keys.size() * width);
    codec.Result(reply.values, room, room.size());
    call.cosine = reply.cosine;
    call.temperature = reply.temperature;
    if (call.with_counts) {
      auto counts = absl::MakeSpan(call.counts).subspan(done, keys.size());
      codec.Result(reply.counts, counts, counts.size());
    }
    std::optional<KeyLists> lists;
    codec.Lists(reply.tags, lists, keys.size(), KeyType::kString);
    for (size_t i = 0; call.with_tags && i < keys.size(); ++i) {
      for (Key tag : lists ? (*lists)[i] : Keys()) tags.emplace_back(tag);
      call.tag_starts.push_back(tags.size());
    }
    for (Key key : keys) call.keys(done++, key);
  };
  Ask<calls::Export>(Sending(RequestOf(call)), take, threads);
  call.tags = OwnedKeys(std::vector<Key>(tags.begin(), tags.end()));
  if (done != total) connection_->RaiseWithAddress(StreamEnded());
}

void RemoteStore::Do(calls::Save& call, const Threads& threads) {
  const pb::SaveRequest request = RequestOf(call);
  call.at_instant();
  bool empty = true;
  const auto take = [&](const pb::Piece& piece) {
    empty &= piece.data.bytes.empty();
    for (absl::string_view chunk : piece.data.bytes.Chunks()) call.sink(chunk);
  };
  Ask<calls::Save>(Sending(request), take, threads);
  if (empty) connection_->RaiseWithAddress(StreamEnded());
}

void RemoteStore::Do(calls::Restore& call, const Threads& threads) {
  const uint64_t size = call.source.size();
  pb::RestoreRequest first = RequestOf(call);
  first.size = size;
  first.source = call.source.name();
  const auto send = [&](MessageStream& stream) {
    bool open = stream.Write(Serialize(first), size == 0);
    for (uint64_t offset = 0; open && offset < size;) {
      Buffer<char> piece(std::min<uint64_t>(kPieceBytes, size - offset));
      call.source.Read(offset, piece.span());
      offset += piece.size();
      pb::RestoreRequest next;
      next.data.bytes = Give(std::move(piece));
      open = stream.Write(Serialize(next), offset == size);
    }
    if (!open) Raise(StreamEnded());
  };
  const auto take = [](pb::Empty) {};
  const auto ask = [&] { Ask<calls::Restore>(send, take, threads); };
  Write(first.header, ask, threads);
}

}  // namespace carls
