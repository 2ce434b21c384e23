// The parts of protos/carls_ops/service.proto, each written and read in one
// place. What is read is checked, so that a store can rely on it.
#ifndef CARLS_KERNELS_SERVICE_MESSAGES_H_
#define CARLS_KERNELS_SERVICE_MESSAGES_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "kernels/config/proto.h"
#include "kernels/table/status.h"
#include "kernels/table/store.h"

namespace carls {

// About the size of one message of a stream.
inline constexpr size_t kPieceBytes = 1 << 20;

// A number for a table or a client that nobody else has. It is not 0.
int64_t NewId();

// ResourceExhausted if a message of this size could not be sent.
absl::Status CheckMessageSize(double bytes, absl::string_view what);

void CopyBytes(const absl::Cord& from, void* to);

// Hands an array over to a message.
template <class T>
absl::Cord Give(Buffer<T> array) {
  const absl::string_view bytes = BytesOf(array.data(), array.size());
  return absl::MakeCordFromExternal(bytes, [array = std::move(array)] {});
}

template <class Array>
absl::Cord CopyOf(const Array& array) {
  Buffer<char> bytes(array.size() * sizeof(array[0]));
  std::copy_n(reinterpret_cast<const char*>(array.data()), bytes.size(),
              bytes.data());
  return Give(std::move(bytes));
}

absl::Status WrongSize(const char* field, size_t bytes,
                       absl::string_view expected);

// A field that must fill `out` exactly.
template <class T>
absl::Status ReadInto(const Proto& proto, const char* field,
                      absl::Span<T> out) {
  const absl::Cord bytes = proto.Cord(field);
  if (bytes.size() != out.size() * sizeof(T))
    return WrongSize(field, bytes.size(), absl::StrCat(out.size() * sizeof(T)));
  CopyBytes(bytes, out.data());
  return absl::OkStatus();
}

// A field of any number of rows of `width` elements, or of exactly `rows`.
template <class T>
absl::StatusOr<Buffer<T>> ReadArray(const Proto& proto, const char* field,
                                    size_t width = 1,
                                    std::optional<size_t> rows = std::nullopt) {
  const absl::Cord bytes = proto.Cord(field);
  const size_t row_bytes = width * sizeof(T);
  if (rows && bytes.size() != *rows * row_bytes)
    return WrongSize(field, bytes.size(), absl::StrCat(*rows * row_bytes));
  if (bytes.size() % row_bytes != 0)
    return WrongSize(field, bytes.size(),
                     absl::StrCat("a multiple of ", row_bytes));
  Buffer<T> array(bytes.size() / sizeof(T));
  CopyBytes(bytes, array.data());
  return array;
}

void WriteKeys(Keys keys, KeyType type, Proto proto);
absl::StatusOr<OwnedKeys> ReadKeys(const Proto& proto, KeyType type,
                                   std::optional<size_t> count = std::nullopt);

struct OwnedKeyLists {
  KeyLists lists() const { return {keys.keys(), starts}; }

  OwnedKeys keys;
  std::vector<int64_t> starts;
};
void WriteKeyLists(KeyLists lists, KeyType type, Proto proto);
void WritePositives(const Positives& positives, KeyType type, Proto proto);
absl::StatusOr<OwnedKeyLists> ReadKeyLists(const Proto& proto, KeyType type);

void WriteDraw(const DrawRequest& request, Proto proto);
absl::StatusOr<DrawRequest> ReadDraw(const Proto& proto,
                                     const Positives& positives);

void WriteObjective(const Objective& objective, Proto proto);
absl::StatusOr<Objective> ReadObjective(const Proto& proto);

// The arrays of floats in a LossReply.
inline constexpr std::pair<const char*, absl::Span<float> LossParts::*>
    kLossFields[] = {
        {"losses", &LossParts::losses},
        {"input_gradients", &LossParts::input_gradients},
        {"offset_gradients", &LossParts::offset_gradients},
        {"positive_coefficients", &LossParts::positive_coefficients},
        {"negative_coefficients", &LossParts::negative_coefficients},
        {"positive_values", &LossParts::positive_values},
        {"own_coefficients", &LossParts::own_coefficients}};

inline constexpr std::pair<const char*, Buffer<float> StepReport::*>
    kReportFields[] = {{"values", &StepReport::values},
                       {"gradients", &StepReport::gradients},
                       {"updates", &StepReport::updates}};

void WriteSample(Sample sample, KeyType type, Proto proto);
absl::StatusOr<Sample> ReadSample(const Proto& proto,
                                  const TableOptions& options,
                                  const DrawRequest& request,
                                  const Positives& positives,
                                  SampleContents contents);

void WriteGradient(const Gradient& gradient, KeyType type, Proto proto);
// The result is measured, and finite.
absl::StatusOr<Gradient> ReadGradient(const Proto& proto,
                                      const TableOptions& options,
                                      const Threads& threads);

struct TableInfo {
  std::string name;
  int64_t id;
  std::string config;
  Stats stats;
};
void WriteInfo(const TableInfo& info, Proto proto);
TableInfo ReadInfo(const Proto& proto);

}  // namespace carls

#endif  // CARLS_KERNELS_SERVICE_MESSAGES_H_
