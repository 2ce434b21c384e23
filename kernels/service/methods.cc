#include "kernels/service/methods.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/config/config.h"
#include "kernels/io/guarded.h"
#include "kernels/service/exchange.h"
#include "kernels/table/limits.h"

namespace carls {
namespace {

absl::Status CheckReply(double bytes) {
  CARLS_RETURN_IF_ERROR(CheckMessageSize(bytes, "The reply"));
  // Working on it takes a few times as much.
  return CheckMemory(4 * bytes, "This call");
}

// Serves as a KeySink. Past `most_bytes` it only counts.
class KeyCollector {
 public:
  KeyCollector(size_t count, size_t most_bytes)
      : keys_(count), most_bytes_(most_bytes) {}

  void operator()(size_t place, Key key) {
    constexpr size_t kAlwaysKept = 15;
    if (key.size() <= kAlwaysKept || (bytes_ += key.size()) <= most_bytes_)
      keys_[place] = key;
  }

  size_t long_key_bytes() const { return bytes_; }
  const std::vector<std::string>& keys() const { return keys_; }

  void Write(size_t begin, size_t end, KeyType type, Proto proto) const {
    WriteKeys(std::vector<Key>(keys_.begin() + begin, keys_.begin() + end),
              type, proto);
  }

 private:
  std::vector<std::string> keys_;
  const size_t most_bytes_;
  std::atomic<size_t> bytes_ = 0;
};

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

absl::Status List(const Exchange& call, const Proto&) {
  for (HostedTable* table : call.catalog.All())
    CARLS_RETURN_IF_ERROR(call.SendInfo(*table, false));
  return absl::OkStatus();
}

absl::Status Open(const Exchange& call, const Proto& request) {
  CARLS_ASSIGN_OR_RETURN(
      HostedTable * table,
      call.catalog.Open(request.Child("header").Bytes("table"),
                        request.Bytes("config")));
  return call.SendInfo(*table);
}

absl::Status Describe(const TableExchange& call) {
  return call.SendInfo(call.table);
}

absl::Status LookupRefs(const TableExchange& call) {
  CARLS_ASSIGN_OR_RETURN(const auto refs,
                         ReadArray<RowRef>(call.request, "references"));
  CARLS_RETURN_IF_ERROR(CheckReply(4.0 * refs.size() * call.dim()));
  Buffer<float> values(refs.size() * call.dim());
  CARLS_RETURN_IF_ERROR(
      call.store.LookupRefs(refs.span(), values.span(), call.threads));
  return call.Send(call.NewReply().SetCord("values", Give(std::move(values))));
}

absl::Status Lookup(const TableExchange& call) {
  if (!call.request.Has("keys")) return LookupRefs(call);
  CARLS_ASSIGN_OR_RETURN(const OwnedKeys keys, call.Keys());
  CARLS_RETURN_IF_ERROR(CheckReply(4.0 * keys.keys().size() * call.dim()));
  Buffer<float> values(keys.keys().size() * call.dim());
  const Unknown unknown = call.request.Bool("initial_values")
                              ? Unknown::kInitialValue
                              : Unknown::kMean;
  CARLS_RETURN_IF_ERROR(
      call.store.Lookup(keys.keys(), unknown, values.span(), call.threads));
  return call.Send(call.NewReply().SetCord("values", Give(std::move(values))));
}

absl::Status Counts(const TableExchange& call) {
  CARLS_ASSIGN_OR_RETURN(const OwnedKeys keys, call.Keys());
  Buffer<int64_t> counts(keys.keys().size());
  CARLS_RETURN_IF_ERROR(
      call.store.Counts(keys.keys(), counts.span(), call.threads));
  return call.Send(call.NewReply().SetCord("counts", Give(std::move(counts))));
}

absl::Status Slots(const TableExchange& call) {
  CARLS_ASSIGN_OR_RETURN(const OwnedKeys keys, call.Keys());
  const size_t floats = keys.keys().size() *
                        call.table.options().optimizer.SlotFloats(call.dim());
  CARLS_RETURN_IF_ERROR(CheckReply(4.0 * floats));
  Buffer<float> slots(floats);
  CARLS_RETURN_IF_ERROR(
      call.store.Slots(keys.keys(), slots.span(), call.threads));
  return call.Send(call.NewReply().SetCord("values", Give(std::move(slots))));
}

// Sends a copy, so that a slow client holds no writer up.
absl::Status Export(const TableExchange& call) {
  const size_t row_bytes = call.dim() * sizeof(float);
  Buffer<float> values;
  std::optional<KeyCollector> keys;
  CARLS_RETURN_IF_ERROR(call.store.Export(
      [&](int64_t rows) -> absl::StatusOr<float*> {
        CARLS_RETURN_IF_ERROR(
            CheckMemory(rows * (row_bytes + 64.0), "A copy of the table"));
        keys.emplace(rows, SIZE_MAX);
        return (values = Buffer<float>(rows * call.dim())).data();
      },
      [&](size_t place, Key key) { (*keys)(place, key); }, call.threads));
  const absl::Cord all = Give(std::move(values));
  const size_t total = keys->keys().size();
  size_t end = 0;
  do {
    const size_t begin = end;
    for (size_t bytes = 0; end < total && bytes < kPieceBytes; ++end)
      bytes += row_bytes + keys->keys()[end].size();
    Proto reply = call.NewReply();
    keys->Write(begin, end, call.key_type(), reply.MutableChild("keys"));
    reply.SetInt("total_rows", total)
        .SetCord("values",
                 all.Subcord(begin * row_bytes, (end - begin) * row_bytes));
    CARLS_RETURN_IF_ERROR(call.Send(reply, end == total));
  } while (end < total);
  return absl::OkStatus();
}

absl::Status Search(const TableExchange& call) {
  const Proto& request = call.request;
  const int64_t k = request.Int("k");
  CARLS_RETURN_IF_ERROR(CheckRange("k", k, 1, kMaxCount));
  CARLS_ASSIGN_OR_RETURN(const auto queries,
                         ReadArray<float>(request, "queries", call.dim()));
  const size_t count = queries.size() / call.dim();
  CARLS_RETURN_IF_ERROR(CheckReply(12.0 * count * k));
  OwnedKeyLists exclude = {{}, std::vector<int64_t>(count + 1)};
  if (request.Has("exclude")) {
    CARLS_ASSIGN_OR_RETURN(
        exclude, ReadKeyLists(request.Child("exclude"), call.key_type()));
    CARLS_RETURN_IF_ERROR(CheckRange("The number of lists in exclude",
                                     exclude.lists().size(), count, count));
  }
  CARLS_ASSIGN_OR_RETURN(const OwnedKeys allow, call.Keys("allow"));
  const SearchRequest search = {
      queries.span(),
      static_cast<size_t>(k),
      request.Bool("cosine"),
      exclude.lists(),
      request.Has("allow") ? std::optional(allow.keys()) : std::nullopt,
      request.Has("temperature") ? std::optional(request.Float("temperature"))
                                 : std::nullopt};
  if (search.allow && search.temperature)
    return absl::InvalidArgumentError(
        "A search with a temperature takes no allow.");
  KeyCollector keys(count * k, kMaxMessageBytes);
  Buffer<float> scores(count * k);
  CARLS_RETURN_IF_ERROR(call.store.Search(
      search, [&](size_t place, Key key) { keys(place, key); }, scores.span(),
      call.threads));
  CARLS_RETURN_IF_ERROR(CheckReply(keys.long_key_bytes()));
  Proto reply = call.NewReply();
  keys.Write(0, count * k, call.key_type(), reply.MutableChild("keys"));
  return call.Send(reply.SetCord("scores", Give(std::move(scores))));
}

template <absl::Status (Store::*kWrite)(Keys, const Threads&)>
absl::Status WriteKeysTo(const TableExchange& call) {
  CARLS_ASSIGN_OR_RETURN(const OwnedKeys keys, call.Keys());
  return call.Write(
      [&] { return (call.store.*kWrite)(keys.keys(), call.threads); });
}

absl::Status Assign(const TableExchange& call) {
  CARLS_ASSIGN_OR_RETURN(const OwnedKeys keys, call.Keys());
  CARLS_ASSIGN_OR_RETURN(
      const auto values,
      ReadArray<float>(call.request, "values", call.dim(), keys.keys().size()));
  const size_t count = keys.keys().size();
  CARLS_ASSIGN_OR_RETURN(
      const auto counts,
      ReadArray<int64_t>(call.request, "counts", 1,
                         call.request.Cord("counts").empty() ? 0 : count));
  CARLS_ASSIGN_OR_RETURN(
      const auto slots,
      ReadArray<float>(call.request, "slots", std::max<size_t>(count, 1)));
  return call.Write([&] {
    return call.store.Assign({keys.keys(), values.span(), counts.span(),
                              slots.span().first(count > 0 ? slots.size() : 0),
                              call.request.Int("first_slot")},
                             call.threads);
  });
}

// Stops a stream that is being gathered while there is a margin.
class Gathering {
 public:
  absl::Status Note(size_t bytes, absl::string_view what) {
    constexpr size_t kCheckEvery = 64 << 20;
    if ((unchecked_ += bytes) < kCheckEvery) return absl::OkStatus();
    return CheckMemory(4.0 * std::exchange(unchecked_, 0), what);
  }

 private:
  size_t unchecked_ = 0;
};

absl::Status Apply(const TableExchange& call) {
  const int64_t count = call.request.Int("count");
  CARLS_RETURN_IF_ERROR(CheckRange("count", count, 1, kMaxCount));
  std::vector<Gradient> step;
  Gathering gathering;
  for (int64_t i = 0; i < count; ++i) {
    CARLS_ASSIGN_OR_RETURN(const Proto request,
                           i == 0 ? call.request : call.Receive());
    CARLS_ASSIGN_OR_RETURN(
        Gradient gradient,
        ReadGradient(request, call.table.options(), call.threads));
    CARLS_RETURN_IF_ERROR(gathering.Note(
        sizeof(float) * gradient.vectors.size() +
            request.Child("keys").Cord("data").size() +
            32 * (gradient.key_terms.size() + gradient.ref_terms.size()),
        "This step"));
    gradient.exchange =
        request.Has("sequence") ? request.Int("sequence") : INT64_MAX;
    step.push_back(std::move(gradient));
  }
  const float scale =
      call.request.Has("scale") ? call.request.Float("scale") : 1;
  CARLS_RETURN_IF_ERROR(CheckFinite("scale", scale));
  StepReport report;
  CARLS_RETURN_IF_ERROR(call.Change([&](int64_t last) {
    step.erase(std::remove_if(step.begin(), step.end(),
                              [&](const Gradient& gradient) {
                                return gradient.exchange <= last;
                              }),
               step.end());
    return call.store.Apply(
        {step, scale, call.request.Bool("report") ? &report : nullptr},
        call.threads);
  }));
  Proto reply = call.NewReply();
  for (const auto& [field, part] : kReportFields)
    reply.SetCord(field, Give(std::move(report.*part)));
  return call.Send(reply);
}

absl::Status SetLearningRate(const TableExchange& call) {
  return call.Write([&] {
    return call.store.SetLearningRate(call.request.Float("learning_rate"),
                                      call.threads);
  });
}

absl::Status Weigh(const TableExchange& call) {
  CARLS_ASSIGN_OR_RETURN(const OwnedKeys keys, call.Keys());
  CARLS_ASSIGN_OR_RETURN(const Sampler sampler,
                         ReadSampler(call.request.Child("sampler")));
  Buffer<double> weights(keys.keys().size());
  CARLS_ASSIGN_OR_RETURN(
      const double total,
      call.store.Weigh(sampler, keys.keys(), weights.span(), call.threads));
  return call.Send(call.NewReply()
                       .SetCord("weights", Give(std::move(weights)))
                       .SetCord("total", CopyOf(BytesOf(&total))));
}

// Reads the positives of a request for `kAnswer`.
template <absl::Status kAnswer(const TableExchange&, const Positives&)>
absl::Status OnPositives(const TableExchange& call) {
  CARLS_ASSIGN_OR_RETURN(
      const auto lists,
      ReadKeyLists(call.request.Child("positives"), call.key_type()));
  return kAnswer(call,
                 Positives(lists.lists(), call.table.options().padding_key));
}

absl::Status DrawSample(const TableExchange& call, const Positives& positives) {
  CARLS_ASSIGN_OR_RETURN(const DrawRequest draw,
                         ReadDraw(call.request.Child("draw"), positives));
  CARLS_RETURN_IF_ERROR(
      CheckReply(8.0 * draw.Lists(positives) * draw.Width(positives) +
                 4.0 * positives.keys.size() * call.dim()));
  CARLS_ASSIGN_OR_RETURN(
      Sample sample,
      call.store.DrawSample(draw, positives,
                            {call.request.Bool("with_keys"),
                             !call.request.Bool("without_values")},
                            call.threads));
  const Proto reply = call.NewReply();
  WriteSample(std::move(sample), call.key_type(), reply);
  return call.Send(reply);
}

// The same for the batch of a LossRequest.
template <absl::Status kAnswer(const TableExchange&, Batch)>
absl::Status OnBatch(const TableExchange& call, const Positives& positives) {
  CARLS_ASSIGN_OR_RETURN(const auto inputs,
                         ReadArray<float>(call.request, "inputs", call.dim(),
                                          positives.examples()));
  return kAnswer(call,
                 {positives, inputs.span(), call.request.Bool("unit_rows")});
}

absl::Status PerExampleLoss(const TableExchange& call, Batch batch) {
  const Positives& positives = batch.positives;
  CARLS_ASSIGN_OR_RETURN(const DrawRequest draw,
                         ReadDraw(call.request.Child("draw"), positives));
  if (draw.sampler.shared)
    return absl::InvalidArgumentError(
        "The sampler is shared, but must be per example.");
  CARLS_ASSIGN_OR_RETURN(const Objective objective,
                         ReadObjective(call.request));
  CARLS_RETURN_IF_ERROR(
      CheckReply(24.0 * positives.examples() * draw.num_samples +
                 4.0 * positives.keys.size() * call.dim()));
  const size_t count = positives.unmasked.size();
  const size_t slots = count * draw.num_samples;
  // In the order of kLossFields.
  Buffer<float> arrays[] = {
      Buffer<float>(count),
      Buffer<float>(count * call.dim()),
      Buffer<float>(count),
      Buffer<float>(positives.keys.size()),
      Buffer<float>(slots),
      Buffer<float>(batch.unit_rows ? positives.keys.size() * call.dim() : 0),
      Buffer<float>(batch.unit_rows ? slots : 0)};
  Buffer<RowRef> negatives(slots);
  LossParts parts = {{}, {}, {}, {}, {}, draw.num_samples, negatives.span()};
  for (size_t i = 0; i < std::size(arrays); ++i)
    parts.*kLossFields[i].second = arrays[i].span();
  CARLS_RETURN_IF_ERROR(
      call.store.PerExampleLoss(draw, objective, batch, parts, call.threads));
  Proto reply = call.NewReply();
  for (size_t i = 0; i < std::size(arrays); ++i)
    reply.SetCord(kLossFields[i].first, Give(std::move(arrays[i])));
  return call.Send(reply.SetCord("negatives", Give(std::move(negatives))));
}

absl::Status ExactLoss(const TableExchange& call, Batch batch) {
  Buffer<float> losses(batch.positives.unmasked.size());
  CARLS_RETURN_IF_ERROR(
      call.store.ExactLoss(batch, losses.span(), call.threads));
  return call.Send(call.NewReply().SetCord("losses", Give(std::move(losses))));
}

absl::Status Save(const TableExchange& call) {
  absl::Cord piece;
  const auto send = [&](bool last) {
    return call.Send(call.NewReply().SetCord("data", std::exchange(piece, {})),
                     last);
  };
  CARLS_RETURN_IF_ERROR(call.store.Save(
      {!call.request.Bool("manual"), std::string(call.request.Cord("waiting"))},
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

template <absl::Status kAnswer(const TableExchange&)>
absl::Status OnTable(const Exchange& call, const Proto& request) {
  const Proto header = request.Child("header");
  CARLS_ASSIGN_OR_RETURN(
      HostedTable * table,
      call.catalog.Find(header.Bytes("table"), header.Int("table_id")));
  return kAnswer({call, request, *table});
}

constexpr std::pair<const char*,
                    absl::Status (*)(const Exchange&, const Proto&)>
    kAnswers[] = {
        {"List", List},
        {"Open", Open},
        {"Describe", OnTable<Describe>},
        {"Lookup", OnTable<Lookup>},
        {"Counts", OnTable<Counts>},
        {"Slots", OnTable<Slots>},
        {"Export", OnTable<Export>},
        {"Search", OnTable<Search>},
        {"Add", OnTable<WriteKeysTo<&Store::Add>>},
        {"Remove", OnTable<WriteKeysTo<&Store::Remove>>},
        {"Assign", OnTable<Assign>},
        {"Apply", OnTable<Apply>},
        {"SetLearningRate", OnTable<SetLearningRate>},
        {"Weigh", OnTable<Weigh>},
        {"DrawSample", OnTable<OnPositives<DrawSample>>},
        {"PerExampleLoss", OnTable<OnPositives<OnBatch<PerExampleLoss>>>},
        {"ExactLoss", OnTable<OnPositives<OnBatch<ExactLoss>>>},
        {"Save", OnTable<Save>},
        {"Restore", OnTable<Restore>},
};

}  // namespace

std::vector<Method> ServiceMethods(Catalog& catalog, const Threads& threads) {
  std::vector<Method> methods;
  for (const auto& [name, answer] : kAnswers) {
    const MethodTypes types = TypesOf(absl::StrCat(kServiceName, ".", name));
    methods.push_back(
        {name,
         [types, answer = answer, &catalog, &threads](MessageStream& stream) {
           return Guarded([&]() -> absl::Status {
             const Exchange call = {types, stream, catalog, threads};
             CARLS_ASSIGN_OR_RETURN(const Proto request, call.Receive());
             return answer(call, request);
           });
         }});
  }
  return methods;
}

}  // namespace carls
