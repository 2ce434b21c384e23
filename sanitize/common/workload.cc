#include "sanitize/common/workload.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/config/config.h"
#include "kernels/simd/instruction_set.h"
#include "sanitize/common/expect.h"
#include "sanitize/common/schema.h"

namespace carls::sanitize {
namespace {

constexpr const char* kOptimizers[] = {
    "sgd {}", "adagrad { init_accumulator_value: 0.1 epsilon: 1e-7 }",
    "rowwise_adagrad { init_accumulator_value: 0 epsilon: 1e-7 }",
    "adam { beta_1: 0.9 beta_2: 0.999 epsilon: 1e-7 }",
    ("ftrl { learning_rate_power: -0.6 initial_accumulator_value: 0.1 "
     "l1_regularization_strength: 0.01 }")};
constexpr const char* kValueTypes[] = {"", " value_type: FLOAT16",
                                       " value_type: BFLOAT16"};
constexpr const char* kInitializers[] = {
    "zero_initializer {}", "random_uniform_initializer { low: -1 high: 1 }",
    "random_normal_initializer { stddev: 0.1 }"};

std::string ConfigText(Round& round, int dim, size_t vocabulary) {
  Dice& dice = round.dice;
  std::string text =
      absl::StrCat("embedding_dimension: ", dim, " seed: ", dice.Below(1000));
  text += dice.OneIn(2) ? " key_type: INT64 int64_padding_key: -1"
                        : " key_type: STRING string_padding_key: ''";
  if (round.number % 3 != 0)
    absl::StrAppend(&text, " max_size: ", vocabulary * 3 / 4);
  // Each type comes with and without max_size.
  text +=
      kValueTypes[(round.number + round.number / 3) % std::size(kValueTypes)];
  if (round.number % 7 % 3 == 2)
    absl::StrAppend(&text, " min_count: 2 sketch_bytes: ",
                    dice.OneOf({1 << 10, 1 << 16, 1 << 25}));
  absl::StrAppend(&text, " knowledge_bank_config { initializer { ",
                  dice.Among(kInitializers),
                  " } } gradient_descent_config { learning_rate: 0.01 ",
                  kOptimizers[round.number % std::size(kOptimizers)]);
  if (dice.OneIn(2)) text += " weight_decay: 0.01";
  if (dice.OneIn(2)) text += " clip_norm: 0.5";
  return text + " }";
}

}  // namespace

Workload ChooseWorkload(Round& round, Size size) {
  const auto sets = simd::SupportedInstructionSets();
  const std::string& set =
      sets[round.number / std::size(kOptimizers) % sets.size()];
  Expect(simd::UseInstructionSet(set), "a supported set can be used");

  Workload workload;
  int dim = 0;
  switch (size) {
    case Size::kTiny:
      workload = {{}, 24, 8, 4, 3, 6};
      dim = round.dice.OneOf({1, 2, 3, 5, 17});
      break;
    case Size::kSmall:
      workload = {{}, 400, 80, 20, 14, 40};
      dim = round.dice.OneOf({1, 3, 7, 15, 16, 17, 33, 67, 131});
      break;
    case Size::kLong:
      workload = {{}, 12000, 4000, 200, 4, 80};
      dim = round.dice.OneOf({3, 5});
      break;
    case Size::kWide:
      workload = {{}, 400, 300, 40, 4, 24};
      dim = round.dice.OneOf({515, 521});
      break;
    case Size::kIndexed:
      workload = {{}, 24000, 600, 0, 100, 4};
      dim = round.dice.OneOf({3, 5});
      break;
  }
  workload.options = ParseTableOptions(
      FromText(kConfigType, ConfigText(round, dim, workload.vocabulary)));
  workload.options.name = "table";
  return workload;
}

}  // namespace carls::sanitize
