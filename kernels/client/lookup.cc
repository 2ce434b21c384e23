#include "kernels/client/lookup.h"

#include <algorithm>
#include <vector>

#include "kernels/base/memory.h"

namespace carls {
namespace {

struct LookupHeader {
  Origin origin;
  int32_t counted;
  float temperature;  // Unless it is 0, the rows end in their biases.
};

using LookupMemo = PackedArrays<LookupHeader>;

}  // namespace

void WriteLookupMemo(Client& table, Keys keys, bool counted, float temperature,
                     AllocateMemo allocate) {
  const int64_t starts[] = {0, static_cast<int64_t>(keys.size())};
  LookupMemo::Create(allocate, {table.NextOrigin(), counted, temperature},
                     {keys, starts}, {});
}

Gradient LookupGradient(const TableOptions& options, absl::string_view memo,
                        absl::Span<const float> upstream,
                        const Threads& threads) {
  auto contents = LookupMemo::Open(memo, options.key_type);
  const float temperature = contents.header.temperature;
  const size_t dim = options.width(temperature > 0), width = options.width();
  const Keys keys = contents.keys.lists().keys;
  if (upstream.size() != keys.size() * dim) RefuseForeignMemo();
  CheckMemory(4.0 * upstream.size(), "This gradient");

  Gradient gradient;
  gradient.origin = contents.header.origin;
  gradient.counted = contents.header.counted != 0;
  if (temperature > 0) gradient.temperature = temperature;
  std::vector<size_t> sources;
  sources.reserve(keys.size());
  gradient.key_terms.reserve(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    if (SameKey(keys[i], options.padding_key)) continue;
    gradient.key_terms.push_back({static_cast<int32_t>(sources.size()), 1});
    sources.push_back(i);
  }
  if (sources.size() == keys.size()) {
    gradient.keys = std::move(contents.keys).Own();
  } else {
    std::vector<Key> kept(sources.size());
    for (size_t i = 0; i < kept.size(); ++i) kept[i] = keys[sources[i]];
    gradient.keys = OwnedKeys(kept);
  }
  gradient.vectors = Buffer<float>(sources.size() * width);
  threads.For(sources.size(), Grain(dim), [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      gradient.vectors[(i + 1) * width - 1] = 0;
      std::copy_n(&upstream[sources[i] * dim], dim,
                  &gradient.vectors[i * width]);
    }
  });
  return gradient;
}

}  // namespace carls
