// The answers that read, write and search rows.

#include <algorithm>
#include <atomic>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kernels/service/answers.h"
#include "kernels/table/limits.h"

namespace carls::answers {
namespace {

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

absl::Status LookupRefs(const TableExchange& call) {
  CARLS_ASSIGN_OR_RETURN(const auto refs,
                         ReadArray<RowRef>(call.request, "references"));
  CARLS_RETURN_IF_ERROR(CheckReply(4.0 * refs.size() * call.dim()));
  Buffer<float> values(refs.size() * call.dim());
  CARLS_RETURN_IF_ERROR(
      call.store.LookupRefs(refs.span(), values.span(), call.threads));
  return call.Send(call.NewReply().SetCord("values", Give(std::move(values))));
}

}  // namespace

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
  return call.Send(
      call.NewStampedReply().SetCord("values", Give(std::move(values))));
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

absl::Status Add(const TableExchange& call) {
  CARLS_ASSIGN_OR_RETURN(const OwnedKeys keys, call.Keys());
  return call.Write([&] { return call.store.Add(keys.keys(), call.threads); });
}

absl::Status Remove(const TableExchange& call) {
  CARLS_ASSIGN_OR_RETURN(const OwnedKeys keys, call.Keys());
  return call.Write(
      [&] { return call.store.Remove(keys.keys(), call.threads); });
}

}  // namespace carls::answers
