#include "sanitize/address/fuzzing.h"

#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "kernels/format/records.h"
#include "sanitize/common/saved.h"

extern "C" int LLVMFuzzerRunDriver(int* argc, char*** argv,
                                   int (*run)(const uint8_t*, size_t));

namespace carls::sanitize {
namespace {

constexpr char kBetweenPieces[] = "<piece>";
constexpr char kBetweenFiles[] = "<file>";
// An input starts with a byte for its round, which decides the kind of table,
// and one for its variant. So many rounds have each optimizer with each type.
constexpr size_t kRounds = 15;
// The corpus starts with at least so many inputs, and one of each variant.
constexpr size_t kFirstInputs = 2 * kRounds;

struct Campaign {
  Target target;
  std::filesystem::path scratch;
  Tally tally;
};
Campaign* campaign;

void Run(size_t round_number, Input& input) {
  RunRound([&](Round& round) { campaign->target.run(round, input); }, 0,
           round_number, campaign->scratch, campaign->tally);
}

int TryInput(const uint8_t* data, size_t size) {
  if (size < 2) return -1;
  Input input(data[1] % campaign->target.variants,
              std::string(data + 2, data + size));
  Run(data[0] % kRounds, input);
  ++campaign->tally["inputs"];
  campaign->tally["accepted"] += input.accepted();
  return 0;
}

std::string WithoutChecksums(const std::string& file) {
  const StringSource source(file);
  std::vector<std::string> records;
  for (uint64_t offset = 0; offset < source.size();)
    records.push_back(ReadNext(source, offset));
  return absl::StrJoin(records, kBetweenPieces);
}

}  // namespace

std::string Input::BytesFor(absl::FunctionRef<std::string()> valid) {
  if (!bytes_) bytes_ = valid();
  return *bytes_;
}

std::vector<std::string> Input::PiecesFor(
    absl::FunctionRef<std::vector<std::string>()> valid) {
  return absl::StrSplit(
      BytesFor([&] { return absl::StrJoin(valid(), kBetweenPieces); }),
      kBetweenPieces);
}

std::string Input::FileFor(
    absl::FunctionRef<std::vector<std::string>()> valid) {
  const std::string bytes = BytesFor([&] {
    std::vector<std::string> files = valid();
    for (std::string& file : files) file = WithoutChecksums(file);
    return absl::StrJoin(files, kBetweenFiles);
  });
  std::string joined;
  const auto append = [&](absl::string_view more) { joined.append(more); };
  for (const absl::string_view file : absl::StrSplit(bytes, kBetweenFiles)) {
    RecordWriter writer(append, {});
    for (const absl::string_view record : absl::StrSplit(file, kBetweenPieces))
      writer.Write({record});
  }
  return joined;
}

bool Input::Accepts(const absl::Status& status) {
  if (is_valid_) ExpectOk(status, "valid input is accepted");
  ExpectOkOrRefusal(status);
  return accepted_ = status.ok();
}

int Fuzz(const Target& target, int argc, char** argv) {
  Expect(argc >= 4, "the arguments are TARGET SCRATCH CORPUS [FOR_LIBFUZZER]");
  campaign = new Campaign{target, argv[2], {}};
  for (size_t n = 0; n < std::max(kFirstInputs, target.variants); ++n) {
    Input input(n % target.variants, std::nullopt);
    const size_t round = (n + n / kRounds) % kRounds;
    Run(round, input);
    if (!input.bytes()) continue;
    std::ofstream(absl::StrCat(argv[3], "/valid-", n), std::ios::binary)
        << char(round) << char(input.variant()) << *input.bytes();
  }
  std::atexit([] { Print(campaign->tally); });
  argv[3] = argv[0];
  argc -= 3, argv += 3;
  return LLVMFuzzerRunDriver(&argc, &argv, TryInput);
}

}  // namespace carls::sanitize
