#include "kernels/service/messages.h"

#include <algorithm>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/config/config.h"
#include "kernels/service/transport.h"
#include "kernels/table/limits.h"
#include "kernels/table/losses.h"

namespace carls {
namespace {

static_assert(sizeof(Term) == 8 && sizeof(RowRef) == 16,
              "They are sent as they lie in memory.");

absl::Status CheckPlaces(const char* field, absl::Span<const int32_t> places,
                         size_t count) {
  for (int32_t place : places) {
    if (place < Sample::kVoid || place >= static_cast<int64_t>(count))
      return CheckRange(absl::StrCat("One of ", field), place, Sample::kVoid,
                        count - 1);
  }
  return absl::OkStatus();
}

}  // namespace

int64_t NewId() {
  std::random_device device;
  return std::uniform_int_distribution<int64_t>(1)(device);
}

absl::Status CheckMessageSize(double bytes, absl::string_view what) {
  if (bytes <= kMaxMessageBytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("%s would have %.0f bytes or more, but a message to or "
                      "from a server may have %d. Use smaller batches.",
                      what, bytes, kMaxMessageBytes));
}

void CopyBytes(const absl::Cord& from, void* to) {
  char* next = static_cast<char*>(to);
  for (absl::string_view chunk : from.Chunks())
    next = std::copy(chunk.begin(), chunk.end(), next);
}

absl::Status WrongSize(const char* field, size_t bytes,
                       absl::string_view expected) {
  return absl::InvalidArgumentError(
      absl::StrCat("The field ", field, " has ", bytes,
                   " bytes, but must have ", expected, "."));
}

void WriteKeys(Keys keys, KeyType type, Proto proto) {
  JoinedKeys joined(keys);
  proto.SetCord("data", Give(std::move(joined.bytes)));
  if (type == KeyType::kString)
    proto.SetCord("lengths", Give(std::move(joined.lengths)));
}

absl::StatusOr<OwnedKeys> ReadKeys(const Proto& proto, KeyType type,
                                   std::optional<size_t> count) {
  const bool integers = type == KeyType::kInt64;
  CARLS_ASSIGN_OR_RETURN(
      Buffer<char> data,
      ReadArray<char>(proto, "data", integers ? sizeof(int64_t) : 1));
  CARLS_ASSIGN_OR_RETURN(
      Buffer<uint32_t> lengths,
      ReadArray<uint32_t>(proto, "lengths", 1, integers ? 0 : count));
  if (integers) {
    lengths = Buffer<uint32_t>(data.size() / sizeof(int64_t));
    std::fill(lengths.begin(), lengths.end(), sizeof(int64_t));
  }
  CARLS_RETURN_IF_ERROR(
      CheckMemory(64.0 * lengths.size(), "This batch of keys"));
  const size_t bytes = data.size();
  std::vector<Key> keys;
  if (!SplitKeys({data.data(), bytes}, lengths.span(), type, keys) ||
      keys.size() != count.value_or(keys.size())) {
    return WrongSize(
        "data", bytes,
        absl::StrCat("as many as its ", count.value_or(lengths.size()),
                     " keys, each of at most ", kMaxKeyBytes));
  }
  return OwnedKeys(std::move(data), std::move(keys));
}

void WriteKeyLists(KeyLists lists, KeyType type, Proto proto) {
  WriteKeys(lists.keys, type, proto.SetCord("starts", CopyOf(lists.starts)));
}

void WritePositives(const Positives& positives, KeyType type, Proto proto) {
  const std::vector<int64_t> starts(positives.starts.begin(),
                                    positives.starts.end());
  WriteKeyLists({positives.keys, starts}, type, proto);
}

absl::StatusOr<OwnedKeyLists> ReadKeyLists(const Proto& proto, KeyType type) {
  CARLS_ASSIGN_OR_RETURN(OwnedKeys keys, ReadKeys(proto, type));
  CARLS_ASSIGN_OR_RETURN(const auto starts,
                         ReadArray<int64_t>(proto, "starts"));
  if (!AreRowSplits(starts.span(), keys.keys().size())) {
    return absl::InvalidArgumentError(absl::StrCat(
        "The field starts must rise from 0 to ", keys.keys().size(), "."));
  }
  return OwnedKeyLists{std::move(keys), {starts.begin(), starts.end()}};
}

void WriteDraw(const DrawRequest& request, Proto proto) {
  WriteSampler(request.sampler, proto.MutableChild("sampler"));
  proto.SetInt("num_samples", request.num_samples)
      .SetBool("fill_masked", request.fill_masked)
      .SetBool("inference", request.inference);
}

absl::StatusOr<DrawRequest> ReadDraw(const Proto& proto,
                                     const Positives& positives) {
  CARLS_ASSIGN_OR_RETURN(const Sampler sampler,
                         ReadSampler(proto.Child("sampler")));
  const int64_t num_samples = proto.Int("num_samples");
  CARLS_RETURN_IF_ERROR(CheckRange("num_samples", num_samples, 1, kMaxCount));
  CARLS_RETURN_IF_ERROR(CheckSlots(positives, num_samples));
  return DrawRequest{sampler, static_cast<size_t>(num_samples),
                     proto.Bool("fill_masked"), proto.Bool("inference")};
}

void WriteObjective(const Objective& objective, Proto proto) {
  proto.SetBool("sigmoid", objective.kind == Objective::Kind::kSigmoid)
      .SetBool("correct", objective.correct)
      .SetBool("divide_labels", objective.divide_labels);
  if (objective.offset) proto.SetFloat("offset", *objective.offset);
}

absl::StatusOr<Objective> ReadObjective(const Proto& proto) {
  Objective objective;
  if (proto.Bool("sigmoid")) objective.kind = Objective::Kind::kSigmoid;
  objective.correct = proto.Bool("correct");
  objective.divide_labels = proto.Bool("divide_labels");
  if (proto.Has("offset")) objective.offset = proto.Float("offset");
  CARLS_RETURN_IF_ERROR(Check(objective));
  return objective;
}

void WriteSample(Sample sample, KeyType type, Proto proto) {
  WriteKeys(sample.keys.keys(), type, proto.MutableChild("keys"));
  proto.SetInt("table_size", sample.table_size)
      .SetCord("negatives", CopyOf(sample.negatives))
      .SetCord("values", Give(std::move(sample.values)))
      .SetCord("slots", Give(std::move(sample.slots)))
      .SetCord("log_counts", Give(std::move(sample.log_counts)))
      .SetCord("positive_places", Give(std::move(sample.positive_places)))
      .SetCord("positive_log_counts",
               Give(std::move(sample.positive_log_counts)));
}

absl::StatusOr<Sample> ReadSample(const Proto& proto,
                                  const TableOptions& options,
                                  const DrawRequest& request,
                                  const Positives& positives,
                                  SampleContents contents) {
  Sample sample;
  sample.table_size = proto.Int("table_size");
  sample.width = request.Width(positives);
  CARLS_ASSIGN_OR_RETURN(const auto negatives,
                         ReadArray<RowRef>(proto, "negatives"));
  sample.negatives.assign(negatives.begin(), negatives.end());
  const size_t drawn = negatives.size();
  const size_t own = positives.keys.size();
  const size_t slots = request.Lists(positives) * sample.width;
  CARLS_ASSIGN_OR_RETURN(sample.keys,
                         ReadKeys(proto.Child("keys"), options.key_type,
                                  contents.keys ? drawn : 0));
  CARLS_ASSIGN_OR_RETURN(sample.values,
                         ReadArray<float>(proto, "values", options.dim,
                                          contents.values ? own + drawn : 0));
  CARLS_ASSIGN_OR_RETURN(sample.slots,
                         ReadArray<int32_t>(proto, "slots", 1, slots));
  CARLS_ASSIGN_OR_RETURN(sample.log_counts,
                         ReadArray<float>(proto, "log_counts", 1, slots));
  CARLS_ASSIGN_OR_RETURN(sample.positive_places,
                         ReadArray<int32_t>(proto, "positive_places", 1, own));
  CARLS_ASSIGN_OR_RETURN(
      sample.positive_log_counts,
      ReadArray<float>(proto, "positive_log_counts", 1, own));
  CARLS_RETURN_IF_ERROR(CheckPlaces("slots", sample.slots, drawn));
  CARLS_RETURN_IF_ERROR(
      CheckPlaces("positive_places", sample.positive_places, drawn));
  return sample;
}

void WriteGradient(const Gradient& gradient, KeyType type, Proto proto) {
  WriteKeys(gradient.keys.keys(), type, proto.MutableChild("keys"));
  proto.SetCord("vectors", CopyOf(gradient.vectors))
      .SetCord("key_terms", CopyOf(gradient.key_terms))
      .SetBool("counted", gradient.counted)
      .SetInt("last_removal", gradient.origin.last_removal)
      .SetCord("references", CopyOf(gradient.refs))
      .SetCord("reference_terms", CopyOf(gradient.ref_terms));
}

absl::StatusOr<Gradient> ReadGradient(const Proto& proto,
                                      const TableOptions& options,
                                      const Threads& threads) {
  Gradient gradient;
  gradient.counted = proto.Bool("counted");
  if (proto.Has("last_removal"))
    gradient.origin.last_removal = proto.Int("last_removal");
  CARLS_ASSIGN_OR_RETURN(gradient.vectors,
                         ReadArray<float>(proto, "vectors", options.dim));
  CARLS_ASSIGN_OR_RETURN(gradient.keys,
                         ReadKeys(proto.Child("keys"), options.key_type));
  const Keys keys = gradient.keys.keys();
  gradient.key_terms.resize(keys.size());
  CARLS_RETURN_IF_ERROR(
      ReadInto(proto, "key_terms", absl::MakeSpan(gradient.key_terms)));
  CARLS_ASSIGN_OR_RETURN(gradient.refs, ReadArray<RowRef>(proto, "references"));
  CARLS_ASSIGN_OR_RETURN(
      gradient.ref_terms,
      ReadArray<Term>(proto, "reference_terms", 1, gradient.refs.size()));
  CARLS_RETURN_IF_ERROR(gradient.CheckAndMeasure(options, threads));
  return gradient;
}

void WriteInfo(const TableInfo& info, Proto proto) {
  proto.SetBytes("name", info.name)
      .SetInt("id", info.id)
      .SetBytes("config", info.config)
      .SetInt("rows", info.stats.rows)
      .SetInt("step", info.stats.step)
      .SetInt("seed", info.stats.seed)
      .SetInt("bytes", info.stats.bytes)
      .SetFloat("learning_rate", info.stats.learning_rate)
      .SetInt("admissions", info.stats.admissions)
      .SetInt("evictions", info.stats.evictions);
}

TableInfo ReadInfo(const Proto& proto) {
  return {proto.Bytes("name"),
          proto.Int("id"),
          proto.Bytes("config"),
          {proto.Int("rows"), proto.Int("step"),
           static_cast<uint64_t>(proto.Int("seed")), proto.Int("bytes"),
           proto.Float("learning_rate"), proto.Int("admissions"),
           proto.Int("evictions")}};
}

}  // namespace carls
