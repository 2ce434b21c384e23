#include "kernels/shards/choice.h"

#include "absl/container/flat_hash_map.h"
#include "kernels/sampling/sampler.h"

namespace carls {
namespace {

struct Candidate {
  double time;
  double weight;
  Key key;
};

TimedDraw::Contents Open(absl::string_view bytes, KeyType key_type,
                         size_t lists, size_t positives) {
  TimedDraw::Contents offer = TimedDraw::Open(bytes, key_type);
  const auto times = std::get<0>(offer.arrays);
  const size_t count = offer.keys.lists().keys.size();
  if (offer.keys.lists().size() != lists ||
      offer.sizes != TimedDraw::Sizes{count, count, lists, positives} ||
      offer.header.rows < 0 || offer.header.rows > kMaxRows ||
      std::any_of(times.begin(), times.end(),
                  [](double time) { return std::isnan(time); })) {
    Refuse("An offer does not come from this draw.");
  }
  return offer;
}

// Leaves the earliest `wanted` of a list's candidates in `chosen`.
Correction ChooseList(absl::Span<const TimedDraw::Contents> offers, size_t list,
                      size_t wanted, bool unique,
                      std::vector<Candidate>& chosen) {
  chosen.clear();
  double total_weight = 0, next_time = HUGE_VAL;
  for (const TimedDraw::Contents& offer : offers) {
    const auto [times, weights, reaches, positive_weights] = offer.arrays;
    for (int64_t i = offer.keys.starts[list]; i < offer.keys.starts[list + 1];
         ++i)
      chosen.push_back({times[i], weights[i], offer.keys.lists().keys[i]});
    total_weight += reaches[list];
    next_time = std::min(next_time, reaches[list]);
  }
  std::sort(
      chosen.begin(), chosen.end(),
      [](const Candidate& a, const Candidate& b) { return a.time < b.time; });
  if (chosen.size() > wanted) {
    next_time = std::min(next_time, chosen[wanted].time);
    chosen.resize(wanted);
  }
  if (chosen.empty() || (unique && next_time == HUGE_VAL)) return {};
  if (unique) return {Correction::Kind::kClock, next_time};
  return {Correction::Kind::kProportional, wanted / total_weight};
}

}  // namespace

Sample Choose(absl::Span<const absl::string_view> bytes, KeyType key_type,
              const DrawRequest& request, const Positives& positives) {
  const size_t lists = request.Lists(positives);
  const size_t own = positives.keys.size();
  Sample sample;
  sample.table_size = 0;
  std::vector<TimedDraw::Contents> offers;
  std::vector<double> positive_weights(own);
  for (absl::string_view offer : bytes) {
    offers.push_back(Open(offer, key_type, lists, own));
    sample.table_size += offers.back().header.rows;
    for (size_t i = 0; i < own; ++i)
      positive_weights[i] += std::get<3>(offers.back().arrays)[i];
  }

  sample.width = request.Width(positives);
  CheckMemory(64.0 * lists * sample.width, "This draw");
  sample.slots = Buffer<int32_t>(lists * sample.width);
  sample.log_counts = Buffer<float>(lists * sample.width);
  sample.positive_log_counts = Buffer<float>(own);
  std::fill(sample.slots.begin(), sample.slots.end(), Sample::kVoid);
  std::fill(sample.log_counts.begin(), sample.log_counts.end(), 0.0f);
  absl::flat_hash_map<Key, int32_t> places;
  std::vector<Key> keys;
  std::vector<Candidate> chosen;
  for (size_t list = 0; list < lists; ++list) {
    const Correction correction =
        ChooseList(offers, list, request.Wanted(positives, list),
                   request.IsUnique(positives), chosen);
    for (size_t i = 0; i < chosen.size(); ++i) {
      const auto [place, fresh] =
          places.try_emplace(chosen[i].key, keys.size());
      if (fresh) {
        keys.push_back(chosen[i].key);
        sample.negatives.push_back({0, place->second, 0});
      }
      sample.slots[list * sample.width + i] = place->second;
      sample.log_counts[list * sample.width + i] =
          correction.LogCount(chosen[i].weight);
    }
    for (auto [p, last] = request.PositivesOf(positives, list); p < last; ++p)
      sample.positive_log_counts[p] = correction.LogCount(positive_weights[p]);
  }
  sample.positive_places = Buffer<int32_t>(own);
  for (size_t p = 0; p < own; ++p) {
    const auto found = places.find(positives.keys[p]);
    sample.positive_places[p] =
        found == places.end() ? Sample::kVoid : found->second;
  }
  sample.keys = OwnedKeys(keys);
  return sample;
}

}  // namespace carls
