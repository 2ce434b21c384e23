// The handlers of the calls with several requests, or several replies.

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/limits.h"
#include "kernels/base/memory.h"
#include "kernels/server/handlers.h"
#include "kernels/service/wire.h"

namespace carls {

// Sends a copy, so that a slow client holds no writer up.
void Handle(Rpc<calls::Export>, const ServerCall& call, HostedTable& table,
            pb::ExportRequest& request) {
  Codec codec(Codec::Mode::kRead, table.options());
  const size_t row_bytes = codec.width(request.with_counts) * sizeof(float);
  Buffer<float> values;
  std::vector<std::string> keys;
  const auto allocate = [&](int64_t rows) {
    CheckMemory(rows * (row_bytes + 64.0), "A copy of the table");
    keys.resize(rows);
    return (values = Buffer<float>(rows * row_bytes / sizeof(float))).data();
  };
  calls::Export rows = {allocate,
                        [&](size_t place, Key key) { keys[place] = key; }};
  Carry(codec, rows, request);
  table.store().Run(rows, call.threads);
  codec.mode = Codec::Mode::kWrite;
  const absl::Cord all = Give(std::move(values));
  size_t end = 0;
  do {
    const size_t begin = end;
    KeyListViews tags = {{}, {0}};
    for (size_t bytes = 0; end < keys.size() && bytes < kPieceBytes; ++end) {
      bytes += row_bytes + keys[end].size();
      if (!rows.with_tags) continue;
      for (int64_t i = rows.tag_starts[end]; i < rows.tag_starts[end + 1]; ++i)
        bytes += tags.keys.emplace_back(rows.tags.keys()[i]).size();
      tags.starts.push_back(tags.keys.size());
    }
    pb::Rows reply;
    reply.cosine = rows.cosine;
    reply.temperature = rows.temperature;
    if (rows.with_counts)
      reply.counts.bytes =
          CopyOf(absl::MakeSpan(rows.counts).subspan(begin, end - begin));
    if (KeyLists lists = tags.lists(); rows.with_tags)
      codec.Lists(reply.tags.emplace(), lists, KeyType::kString);
    reply.total_rows = keys.size();
    reply.values.bytes =
        all.Subcord(begin * row_bytes, (end - begin) * row_bytes);
    const std::vector<Key> views(keys.begin() + begin, keys.begin() + end);
    Keys piece = views;
    codec.KeyArray(reply.keys, piece);
    call.Send(reply, end == keys.size());
  } while (end < keys.size());
}

void Handle(Rpc<calls::Apply>, const ServerCall& call, HostedTable& table,
            pb::ApplyRequest& first) {
  CheckRange("count", first.count, 1, kMaxCount);
  Codec codec(Codec::Mode::kRead, table.options());
  std::vector<Gradient> step;
  for (int64_t i = 0; i < first.count; ++i) {
    auto request = i == 0 ? first : call.Receive<pb::ApplyRequest>();
    Gradient& gradient = step.emplace_back();
    Carry(codec, gradient, request);
    gradient.CheckAndMeasure(table.options(), call.threads);
    // Only old files have these, and a replay would read them as those do.
    for (Term term : gradient.ref_terms) {
      if (term.vector == Term::kOwnRow)
        Refuse("A reference's vector is -1, but must be -2 or at least 0.");
    }
    // Applying it takes about as much again.
    CheckMemory(2.0 * gradient.bytes(), "This step");
    gradient.round = request.sequence.value_or(INT64_MAX);
  }
  const float scale = first.scale.value_or(1);
  CheckFinite("scale", scale);
  StepReport report;
  calls::Apply apply = {{}, scale, first.report ? &report : nullptr};
  apply.rate_factor = first.rate_factor.value_or(1);
  apply.decay = first.decay;
  const auto write = [&](int64_t last) {
    const auto is_old = [&](const Gradient& gradient) {
      return gradient.round <= last;
    };
    step.erase(std::remove_if(step.begin(), step.end(), is_old), step.end());
    apply.gradients = absl::MakeSpan(step);
    table.store().Run(apply, call.threads);
  };
  table.Write(first.header.client, first.header.sequence, write, nullptr,
              &apply);
  pb::ApplyReply reply;
  codec.mode = Codec::Mode::kWrite;
  Carry(codec, report, reply);
  call.Send(reply);
}

void Handle(Rpc<calls::Save>, const ServerCall& call, HostedTable& table,
            pb::SaveRequest& request) {
  pb::Piece piece;
  const auto sink = [&](absl::string_view bytes) {
    piece.data.bytes.Append(CopyOf(bytes));
    if (piece.data.bytes.size() >= kPieceBytes)
      call.Send(std::exchange(piece, {}), false);
  };
  calls::Save save = {{}, sink};
  Codec codec(Codec::Mode::kRead, table.options());
  Carry(codec, save, request);
  table.store().Run(save, call.threads);
  call.Send(piece);
}

void Handle(Rpc<calls::Restore>, const ServerCall& call, HostedTable& table,
            pb::RestoreRequest& first) {
  CheckRange("size", first.size, 0, INT64_MAX);
  // The bytes, and then the rows that are made of them.
  CheckMemory(2.0 * first.size, absl::StrCat("Restoring ", first.source));
  absl::Cord bytes = first.data.bytes;
  while (bytes.size() < static_cast<uint64_t>(first.size))
    bytes.Append(call.Receive<pb::RestoreRequest>().data.bytes);
  const auto source = OpenCord(std::move(bytes), first.source);
  calls::Restore restore = {*source, true};
  Codec codec(Codec::Mode::kRead, table.options());
  Carry(codec, restore, first);
  table.Write(first.header.client, first.header.sequence,
              [&](int64_t) { table.store().Run(restore, call.threads); });
  call.Send(pb::Empty());
}

}  // namespace carls
