#include "kernels/service/remote_store.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/config/config.h"

namespace carls {

RemoteStore::RemoteStore(TableOptions options, std::string address,
                         int64_t timeout_ms)
    : options_(std::move(options)),
      address_(std::move(address)),
      client_id_(NewId()),
      timeout_ms_(timeout_ms) {}

Client::Patience RemoteStore::patience() const {
  Client::Patience patience;
  if (const int64_t timeout = timeout_ms_; timeout >= 0)
    patience.timeout = absl::Milliseconds(timeout);
  if (!hasty_) return patience;
  return {std::min(patience.timeout, absl::Seconds(3)), absl::ZeroDuration()};
}

absl::Status RemoteStore::Note(absl::Status status) const {
  if (!hasty_) away_ = IsUnanswered(status);
  return status;
}

void RemoteStore::NoteRemovals(const Proto& reply) {
  const int64_t stamp = reply.Int("last_removal");
  for (int64_t known = last_removal_;
       known < stamp && !last_removal_.compare_exchange_weak(known, stamp);) {
  }
}

absl::StatusOr<TableInfo> RemoteStore::Open(const Credentials& credentials,
                                            const Threads& threads) {
  absl::MutexLock lock(join_mutex_);
  if (client_ != nullptr)
    return absl::FailedPreconditionError("The table is open already.");
  return Join("Open", credentials, threads);
}

absl::StatusOr<TableInfo> RemoteStore::Join(absl::string_view method,
                                            const Credentials& credentials,
                                            const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(auto client, Client::Create(address_, credentials));
  Proto request = NewRequest(method);
  request.MutableChild("header").SetBytes("table", options_.name);
  if (method == "Open") request.SetBytes("config", options_.config);
  CARLS_ASSIGN_OR_RETURN(
      const Proto reply,
      client->Call(method, request, patience(), threads.cancellation()));
  TableInfo info = ReadInfo(reply);
  // Whoever opens a table compares the whole config, but a saved graph cannot.
  CARLS_ASSIGN_OR_RETURN(const TableOptions found,
                         ParseTableOptions(info.config));
  if (method != "Open" &&
      (found.dim != options_.dim || found.key_type != options_.key_type ||
       found.padding_key != options_.padding_key)) {
    return client->Blame(absl::FailedPreconditionError(absl::StrCat(
        "Table \"", options_.name, "\" has dim ", found.dim,
        ", but this graph needs dim ", options_.dim,
        " and the key type and padding key that it was saved with.")));
  }
  client_ = std::move(client);
  table_id_ = info.id;
  return info;
}

absl::StatusOr<RemoteStore::Request> RemoteStore::Begin(
    absl::string_view method, const Threads& threads) {
  absl::MutexLock lock(join_mutex_);
  if (client_ == nullptr)
    CARLS_RETURN_IF_ERROR(
        Join("Describe", Credentials::FromEnvironment(), threads).status());
  Proto proto = NewRequest(method);
  proto.MutableChild("header")
      .SetBytes("table", options_.name)
      .SetInt("table_id", table_id_);
  return Request{method, proto, threads};
}

absl::StatusOr<RemoteStore::Request> RemoteStore::Begin(
    absl::string_view method, Keys keys, const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(Request request, Begin(method, threads));
  WriteKeys(keys, options_.key_type, request.proto.MutableChild("keys"));
  return request;
}

absl::StatusOr<RemoteStore::Request> RemoteStore::Begin(
    absl::string_view method, Batch batch, const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(Request request, Begin(method, threads));
  WritePositives(batch.positives, options_.key_type,
                 request.proto.MutableChild("positives"));
  request.proto.SetCord("inputs", CopyOf(batch.inputs))
      .SetBool("unit_rows", batch.unit_rows)
      .SetBool("own_directions", batch.own_directions);
  return request;
}

absl::Status RemoteStore::Read(const Request& request,
                               Client::Receive receive) const {
  const absl::StatusOr<Proto> reply =
      client_->Call(request.method, request.proto, patience(),
                    request.threads.cancellation());
  CARLS_RETURN_IF_ERROR(Note(reply.status()));
  return client_->Blame(receive(*reply));
}

absl::Status RemoteStore::ReadStream(const Request& request,
                                     Client::Receive receive) const {
  return Note(client_->Ask(request.method, request.proto, receive, patience(),
                           request.threads.cancellation()));
}

void RemoteStore::Number(Request& request) {
  request.proto.MutableChild("header")
      .SetInt("client", client_id_)
      .SetInt("sequence", ++sequence_);
}

absl::Status RemoteStore::Write(Request request, Client::Send send) {
  absl::MutexLock lock(write_mutex_);
  CARLS_RETURN_IF_ERROR(SendSteps(request.threads));
  Number(request);
  return Note(client_->Call(
      request.method, send, [](const Proto&) { return absl::OkStatus(); },
      patience(), request.threads.cancellation()));
}

absl::Status RemoteStore::Write(Request request) {
  return Write(request, [&](MessageStream& stream) {
    return SendAll({request.proto.Serialize()}, stream);
  });
}

absl::Status RemoteStore::SendSteps(const Threads& threads,
                                    StepReport* report) {
  const auto send = [&](MessageStream& stream) {
    return SendAll(unanswered_steps_.front(), stream);
  };
  const auto receive = [&](const Proto& reply) -> absl::Status {
    if (report == nullptr) return absl::OkStatus();
    for (const auto& [field, part] : kReportFields) {
      CARLS_ASSIGN_OR_RETURN(report->*part,
                             ReadArray<float>(reply, field, options_.dim));
    }
    return absl::OkStatus();
  };
  absl::Status refusal;
  for (; !unanswered_steps_.empty(); unanswered_steps_.pop_front()) {
    const absl::Status status = Note(client_->Call(
        "Apply", send, receive, patience(), threads.cancellation()));
    if (IsUnanswered(status)) {
      has_unanswered_steps_ = true;
      return refusal.ok() ? status : refusal;
    }
    refusal.Update(status);
  }
  has_unanswered_steps_ = false;
  return refusal;
}

absl::Status RemoteStore::Apply(const Step& step, const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(Request first, Begin("Apply", threads));
  absl::MutexLock lock(write_mutex_);
  Number(first);
  if (step.group != 0)
    first.proto.MutableChild("header")
        .SetInt("client", step.group)
        .SetInt("sequence", step.gradients.back().exchange);
  first.proto.SetInt("count", step.gradients.size())
      .SetFloat("scale", step.scale)
      .SetBool("report", step.report != nullptr);
  std::vector<absl::Cord> requests;
  for (const Gradient& gradient : step.gradients) {
    Proto request = requests.empty() ? first.proto : NewRequest("Apply");
    if (step.group != 0) request.SetInt("sequence", gradient.exchange);
    WriteGradient(gradient, options_.key_type, request);
    requests.push_back(request.Serialize());
  }
  unanswered_steps_.push_back(std::move(requests));
  return SendSteps(threads, step.report);
}

absl::Status RemoteStore::SetLearningRate(float rate, const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(Request request, Begin("SetLearningRate", threads));
  request.proto.SetFloat("learning_rate", rate);
  return Write(request);
}

absl::Status RemoteStore::Settle(const Threads& threads) {
  if (!has_unanswered_steps_) return absl::OkStatus();
  absl::MutexLock lock(write_mutex_);
  return SendSteps(threads);
}

absl::Status RemoteStore::Add(Keys keys, const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(const Request request, Begin("Add", keys, threads));
  return Write(request);
}

absl::Status RemoteStore::Remove(Keys keys, const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(const Request request, Begin("Remove", keys, threads));
  return Write(request);
}

absl::Status RemoteStore::Assign(const Assignment& assignment,
                                 const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(Request request,
                         Begin("Assign", assignment.keys, threads));
  request.proto.SetCord("values", CopyOf(assignment.values))
      .SetCord("counts", CopyOf(assignment.counts))
      .SetCord("slots", CopyOf(assignment.slots))
      .SetInt("first_slot", assignment.first_slot);
  return Write(request);
}

absl::Status RemoteStore::Restore(const ByteSource& source,
                                  bool optimizer_state,
                                  const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(Request first, Begin("Restore", threads));
  first.proto.SetInt("size", source.size())
      .SetBytes("source", source.name())
      .SetBool("optimizer_state", optimizer_state);
  return Write(first, [&](MessageStream& stream) {
    bool open = stream.Write(first.proto.Serialize(), source.size() == 0);
    for (uint64_t offset = 0; open && offset < source.size();) {
      Buffer<char> piece(
          std::min<uint64_t>(kPieceBytes, source.size() - offset));
      CARLS_RETURN_IF_ERROR(source.Read(offset, piece.span()));
      offset += piece.size();
      open = stream.Write(NewRequest("Restore")
                              .SetCord("data", Give(std::move(piece)))
                              .Serialize(),
                          offset == source.size());
    }
    return open ? absl::OkStatus() : StreamEnded();
  });
}

absl::StatusOr<Stats> RemoteStore::GetStats(const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(const Request request, Begin("Describe", threads));
  Stats stats;
  CARLS_RETURN_IF_ERROR(Read(request, [&](const Proto& reply) {
    NoteRemovals(reply);
    stats = ReadInfo(reply).stats;
    return absl::OkStatus();
  }));
  return stats;
}

absl::Status RemoteStore::Lookup(Keys keys, Unknown unknown,
                                 absl::Span<float> values,
                                 const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(Request request, Begin("Lookup", keys, threads));
  request.proto.SetBool("initial_values", unknown == Unknown::kInitialValue);
  return Read(request, [&](const Proto& reply) {
    NoteRemovals(reply);
    return ReadInto(reply, "values", values);
  });
}

absl::Status RemoteStore::LookupRefs(absl::Span<const RowRef> refs,
                                     absl::Span<float> values,
                                     const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(Request request, Begin("Lookup", threads));
  request.proto.SetCord("references", CopyOf(refs));
  return Read(request, [&](const Proto& reply) {
    return ReadInto(reply, "values", values);
  });
}

absl::Status RemoteStore::Counts(Keys keys, absl::Span<int64_t> counts,
                                 const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(const Request request, Begin("Counts", keys, threads));
  return Read(request, [&](const Proto& reply) {
    return ReadInto(reply, "counts", counts);
  });
}

absl::Status RemoteStore::Slots(Keys keys, absl::Span<float> slots,
                                const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(const Request request, Begin("Slots", keys, threads));
  return Read(request, [&](const Proto& reply) {
    return ReadInto(reply, "values", slots);
  });
}

absl::Status RemoteStore::Export(
    absl::FunctionRef<absl::StatusOr<float*>(int64_t rows)> allocate,
    KeySink keys, const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(const Request request, Begin("Export", threads));
  float* values = nullptr;
  int64_t total = -1, done = 0;
  CARLS_RETURN_IF_ERROR(
      ReadStream(request, [&](const Proto& reply) -> absl::Status {
        if (total < 0) {
          total = reply.Int("total_rows");
          CARLS_RETURN_IF_ERROR(CheckRange("total_rows", total, 0, kMaxRows));
          CARLS_ASSIGN_OR_RETURN(values, allocate(total));
        }
        CARLS_ASSIGN_OR_RETURN(
            const OwnedKeys piece,
            ReadKeys(reply.Child("keys"), options_.key_type));
        const size_t count = piece.keys().size();
        CARLS_RETURN_IF_ERROR(
            CheckRange("The number of rows sent", done + count, 0, total));
        CARLS_RETURN_IF_ERROR(
            ReadInto(reply, "values",
                     absl::Span<float>(values + done * options_.dim,
                                       count * options_.dim)));
        for (Key key : piece.keys()) keys(done++, key);
        return absl::OkStatus();
      }));
  return done == total ? absl::OkStatus() : client_->Blame(StreamEnded());
}

absl::Status RemoteStore::Save(const ClientState& client, ByteSink sink,
                               const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(Request request, Begin("Save", threads));
  request.proto.SetBool("manual", !client.auto_apply)
      .SetCord("waiting", CopyOf(client.waiting))
      .SetCord("last_removals", CopyOf(client.last_removals));
  bool empty = true;
  CARLS_RETURN_IF_ERROR(ReadStream(request, [&](const Proto& reply) {
    const absl::Cord piece = reply.Cord("data");
    empty &= piece.empty();
    for (absl::string_view chunk : piece.Chunks())
      CARLS_RETURN_IF_ERROR(sink(chunk));
    return absl::OkStatus();
  }));
  return empty ? client_->Blame(StreamEnded()) : absl::OkStatus();
}

absl::StatusOr<double> RemoteStore::Weigh(const Sampler& sampler, Keys keys,
                                          absl::Span<double> weights,
                                          const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(Request request, Begin("Weigh", keys, threads));
  WriteSampler(sampler, request.proto.MutableChild("sampler"));
  double total;
  CARLS_RETURN_IF_ERROR(Read(request, [&](const Proto& reply) {
    CARLS_RETURN_IF_ERROR(ReadInto(reply, "total", absl::MakeSpan(&total, 1)));
    return ReadInto(reply, "weights", weights);
  }));
  return total;
}

absl::StatusOr<Sample> RemoteStore::DrawSample(const DrawRequest& draw,
                                               const Positives& positives,
                                               SampleContents contents,
                                               const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(Request request, Begin("DrawSample", threads));
  WritePositives(positives, options_.key_type,
                 request.proto.MutableChild("positives"));
  WriteDraw(draw, request.proto.MutableChild("draw"));
  request.proto.SetBool("with_keys", contents.keys)
      .SetBool("without_values", !contents.values);
  Sample sample;
  CARLS_RETURN_IF_ERROR(Read(request, [&](const Proto& reply) -> absl::Status {
    NoteRemovals(reply);
    CARLS_ASSIGN_OR_RETURN(
        sample, ReadSample(reply, options_, draw, positives, contents));
    return absl::OkStatus();
  }));
  return sample;
}

absl::Status RemoteStore::PerExampleLoss(const DrawRequest& draw,
                                         const Objective& objective,
                                         Batch batch, const LossParts& parts,
                                         const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(Request request,
                         Begin("PerExampleLoss", batch, threads));
  WriteDraw(draw, request.proto.MutableChild("draw"));
  WriteObjective(objective, request.proto);
  return Read(request, [&](const Proto& reply) {
    NoteRemovals(reply);
    for (const auto& [field, part] : kLossFields)
      CARLS_RETURN_IF_ERROR(ReadInto(reply, field, parts.*part));
    return ReadInto(reply, "negatives", parts.negatives);
  });
}

absl::Status RemoteStore::ExactLoss(Batch batch, absl::Span<float> losses,
                                    const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(const Request request,
                         Begin("ExactLoss", batch, threads));
  return Read(request, [&](const Proto& reply) {
    return ReadInto(reply, "losses", losses);
  });
}

absl::Status RemoteStore::Search(const SearchRequest& search, KeySink keys,
                                 absl::Span<float> scores,
                                 const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(Request request, Begin("Search", threads));
  Proto& proto = request.proto;
  proto.SetCord("queries", CopyOf(search.queries))
      .SetInt("k", search.k)
      .SetBool("cosine", search.cosine);
  WriteKeyLists(search.exclude, options_.key_type,
                proto.MutableChild("exclude"));
  if (search.temperature) proto.SetFloat("temperature", *search.temperature);
  if (search.allow)
    WriteKeys(*search.allow, options_.key_type, proto.MutableChild("allow"));
  return Read(request, [&](const Proto& reply) -> absl::Status {
    CARLS_ASSIGN_OR_RETURN(
        const OwnedKeys found,
        ReadKeys(reply.Child("keys"), options_.key_type, scores.size()));
    for (size_t i = 0; i < scores.size(); ++i) keys(i, found.keys()[i]);
    return ReadInto(reply, "scores", scores);
  });
}

}  // namespace carls
