// Hands libFuzzer's bytes to a target, in the place of something valid.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "sanitize/common/rounds.h"

namespace carls::sanitize {

// A target first runs without bytes, and what it would have used then is the
// corpus that libFuzzer starts from.
class Input {
 public:
  Input(size_t variant, std::optional<std::string> bytes)
      : variant_(variant), is_valid_(!bytes), bytes_(std::move(bytes)) {}

  // Which of the target's ways to take.
  size_t variant() const { return variant_; }
  const std::optional<std::string>& bytes() const { return bytes_; }
  bool accepted() const { return accepted_; }

  std::string BytesFor(absl::FunctionRef<std::string()> valid);
  // Such as the messages of a call. A mark parts them, so that their lengths
  // are free to change.
  std::vector<std::string> PiecesFor(
      absl::FunctionRef<std::vector<std::string>()> valid);
  // For files of records, one after the other. Their checksums are always good,
  // or hardly any change would get past them.
  std::string FileFor(absl::FunctionRef<std::vector<std::string>()> valid);

  // Valid bytes must be accepted, and others may be refused.
  bool Accepts(const absl::Status& status);

 private:
  const size_t variant_;
  const bool is_valid_;
  std::optional<std::string> bytes_;
  bool accepted_ = false;
};

struct Target {
  void (*run)(Round& round, Input& input);
  size_t variants;
};

// A driver's main function. Its arguments are the target's name, a directory to
// work in, one for the corpus, and then libFuzzer's own.
int Fuzz(const Target& target, int argc, char** argv);

}  // namespace carls::sanitize
