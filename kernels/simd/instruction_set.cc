#include "kernels/simd/instruction_set.h"

#include "kernels/simd/targets.h"

#define HWY_TARGET_INCLUDE "kernels/simd/instruction_set.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace carls::simd::HWY_NAMESPACE {

std::string InstructionSet() { return hwy::TargetName(HWY_TARGET); }

}  // namespace carls::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace carls::simd {
namespace {

std::vector<void (*)()>& Binders() {
  static std::vector<void (*)()> binders;
  return binders;
}

}  // namespace

Binding::Binding(void (*bind)()) {
  hwy::GetChosenTarget().Update(hwy::SupportedTargets());
  Binders().emplace_back(bind)();
}

CARLS_DISPATCH(InstructionSet);

std::vector<std::string> SupportedInstructionSets() {
  std::vector<std::string> names;
  for (int64_t target : hwy::SupportedAndGeneratedTargets()) {
    names.push_back(hwy::TargetName(target));
  }
  return names;
}

bool UseInstructionSet(const std::string& name) {
  for (int64_t target : hwy::SupportedAndGeneratedTargets()) {
    if (name != hwy::TargetName(target)) continue;
    hwy::GetChosenTarget().Update(target);
    for (const auto bind : Binders()) bind();
    return true;
  }
  return false;
}

}  // namespace carls::simd
#endif
