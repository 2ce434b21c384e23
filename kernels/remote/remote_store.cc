#include "kernels/remote/remote_store.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/limits.h"
#include "kernels/config/config.h"

namespace carls {

RemoteStore::RemoteStore(TableOptions options, std::string address,
                         int64_t timeout_ms)
    : options_(std::move(options)),
      address_(std::move(address)),
      client_id_(NewId()),
      timeout_ms_(timeout_ms) {}

TimeLimits RemoteStore::limits() const {
  TimeLimits limits;
  if (const int64_t timeout = timeout_ms_; timeout >= 0)
    limits.timeout = absl::Milliseconds(timeout);
  if (!brief_) return limits;
  return {std::min(limits.timeout, absl::Seconds(3)), absl::ZeroDuration()};
}

void RemoteStore::Note(const absl::Status& status) const {
  if (!brief_) away_ = IsUnanswered(status);
}

pb::TableInfo RemoteStore::Open(const Credentials& credentials,
                                const Threads& threads, bool create) {
  absl::MutexLock lock(join_mutex_);
  if (connection_ != nullptr)
    Fail(Code::kFailedPrecondition, "The table is open already.");
  return Join(create, credentials, threads);
}

pb::TableInfo RemoteStore::Join(bool create, const Credentials& credentials,
                                const Threads& threads) {
  auto connection = Connection::Create(address_, credentials);
  Cancellation* const cancellation = threads.cancellation();
  connection->Greet(limits(), cancellation);
  const pb::TableInfo info =
      create ? connection->AskOnce<calls::Open>({NewHeader(), options_.config},
                                                limits(), cancellation)
             : connection->AskOnce<calls::Describe>({NewHeader()}, limits(),
                                                    cancellation);
  // Whoever opens a table compares the whole config, but a saved graph cannot.
  const TableOptions found = ParseTableOptions(info.config);
  if (!create && (found.dim != options_.dim || found.bias != options_.bias ||
                  found.key_type != options_.key_type ||
                  found.padding_key != options_.padding_key)) {
    connection->RaiseWithAddress(absl::FailedPreconditionError(absl::StrCat(
        "Table \"", options_.name, "\" has dim ", found.dim,
        ", but this graph needs dim ", options_.dim,
        " and the bias, key type and padding key that it was saved with.")));
  }
  connection_ = std::move(connection);
  table_id_ = info.id;
  return info;
}

template <class Call>
void RemoteStore::Do(Call& call, const Threads& threads) {
  auto request = RequestOf(call);
  const auto take = [&](auto& reply) { TakeReply(call, reply); };
  const auto ask = [&] { Ask<Call>(Sending(request), take, threads); };
  calls::kWrites<Call> ? Write(request.header, ask, threads) : ask();
}

void RemoteStore::JoinIfNew(const Threads& threads) {
  absl::MutexLock lock(join_mutex_);
  if (connection_ == nullptr)
    Join(false, Credentials::FromEnvironment(), threads);
}

void RemoteStore::Dispatch(calls::Any call, const Threads& threads) {
  JoinIfNew(threads);
  std::visit([&](auto* chosen) { Do(*chosen, threads); }, call);
}

void RemoteStore::Write(pb::Header& header, absl::FunctionRef<void()> ask,
                        const Threads& threads) {
  absl::MutexLock lock(write_mutex_);
  SendSteps(threads);
  header.sequence = ++sequence_;
  ask();
  acknowledged_ = header.sequence;
}

void RemoteStore::Settle(const Threads& threads) {
  if (!has_unanswered_steps_) return;
  absl::MutexLock lock(write_mutex_);
  SendSteps(threads);
}

void RemoteStore::SendSteps(const Threads& threads, StepReport* report) {
  const auto take = [&](pb::ApplyReply& reply) {
    if (report) Wire(Wire::Mode::kRead, options_).Carry(*report, reply);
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
  Wire wire(Wire::Mode::kWrite, options_);
  std::vector<absl::Cord> requests;
  for (Gradient& gradient : step.gradients) {
    if (step.group != 0) request.sequence = gradient.round;
    wire.Carry(gradient, request);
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
