#pragma once

#include "absl/container/flat_hash_set.h"
#include "kernels/model/change_set.h"
#include "kernels/rows/rows.h"

namespace carls {

// What Rows::Overwrite will do to the order of use. See ChangeSet.
struct Rearrangement {
  std::vector<MovedRow> moved;
  std::vector<RowId> entered;
};

// Nothing unless the arguments are fit for Rows::Overwrite. `places` may go
// on with rows that stay where they are. `latest` are the entries of `places`
// that end the order of use.
inline std::optional<Rearrangement> PlanOverwrite(
    const Rows& rows, const Rows& source, absl::Span<const RowId> places,
    RowId size, absl::Span<const RowId> latest, const Threads& threads) {
  const absl::Span<const RowId> all = places;
  places = all.subspan(0, source.size());
  const auto staying = all.subspan(places.size());
  const auto rises_below = [](absl::Span<const RowId> list, RowId end) {
    return std::adjacent_find(list.begin(), list.end(),
                              std::greater_equal<>()) == list.end() &&
           (list.empty() || (list.front() >= 0 && list.back() < end));
  };
  const auto is_overwritten = [&](RowId row) {
    return std::binary_search(places.begin(), places.end(), row);
  };
  const auto first_new =
      std::lower_bound(places.begin(), places.end(), rows.size());
  if (!rises_below(places, size) ||
      !rises_below(staying, std::min(size, rows.size())) ||
      std::any_of(staying.begin(), staying.end(), is_overwritten) ||
      places.end() - first_new != std::max(size - rows.size(), 0))
    return std::nullopt;
  std::vector<bool> is_latest(all.size());
  for (RowId i : latest) {
    if (is_latest[i]) return std::nullopt;
    is_latest[i] = true;
  }
  std::vector<Key> keys(places.size());
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = source.key(i);
  const Buffer<RowId> found = rows.Find(keys, threads);

  Rearrangement plan;
  std::vector<MovedRow> lowered;
  absl::flat_hash_set<RowId> vacated;
  std::vector<bool> stays(places.size());
  for (size_t i = 0; i < places.size(); ++i) {
    if (found[i] != kNoRow && found[i] != places[i] && found[i] < size &&
        !is_overwritten(found[i]))
      return std::nullopt;
    if (is_latest[i] || (stays[i] = found[i] == places[i])) continue;
    if (found[i] < places[i]) {
      plan.entered.push_back(places[i]);
    } else {
      lowered.push_back({found[i], places[i]});
      vacated.insert(found[i]);
    }
  }
  const auto leave = [&](RowId row) {
    if (!vacated.contains(row)) plan.moved.push_back({row, kNoRow});
  };
  for (size_t i = 0; places.begin() + i != first_new; ++i) {
    if (!stays[i]) leave(places[i]);
  }
  for (size_t i = places.size(); i < all.size(); ++i) {
    if (is_latest[i]) leave(all[i]);
  }
  for (RowId row = size; row < rows.size(); ++row) leave(row);
  plan.moved.insert(plan.moved.end(), lowered.begin(), lowered.end());
  for (RowId i : latest) plan.entered.push_back(all[i]);
  return plan;
}

}  // namespace carls
