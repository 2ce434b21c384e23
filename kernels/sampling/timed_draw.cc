#include "kernels/sampling/timed_draw.h"

namespace carls {

void DrawWithTimes(const DrawRequest& request, const Distribution& distribution,
                   const Positives& positives, const Rows& rows, Shard shard,
                   Random random, AllocateMemo allocate,
                   const Threads& threads) {
  const Buffer<RowId> positive_rows = rows.Find(positives.keys, threads);
  const Draw draw = DrawNegatives(request, distribution, positives,
                                  positive_rows, random.Fork(0), threads);
  const size_t lists = draw.corrections.size();
  const bool unique = request.IsUnique(positives);
  KeyListViews candidates = {{}, {0}};
  for (size_t list = 0; list < lists; ++list) {
    for (RowId row : draw.rows.span().subspan(list * draw.width, draw.width)) {
      if (row != kNoRow) candidates.keys.push_back(rows.key(row));
    }
    candidates.starts.push_back(candidates.keys.size());
  }
  const size_t count = candidates.keys.size();
  const auto [times, weights, reaches, positive_weights] =
      TimedDraw::Create(allocate, {rows.size()}, candidates.lists(),
                        {count, count, lists, positive_rows.size()});

  for (size_t list = 0; list < lists; ++list) {
    Random own = random.Fork(1).Fork(request.StreamOf(positives, list));
    const Correction correction = draw.corrections[list];
    const bool drew = correction.kind != Correction::Kind::kNone;
    const double reach = reaches[list] =
        unique ? (drew ? correction.rate : HUGE_VAL)
               : (drew ? request.Wanted(positives, list) / correction.rate : 0);
    const RowId* row = draw.rows.data() + list * draw.width;
    double clock = 0;
    for (int64_t i = candidates.starts[list]; i < candidates.starts[list + 1];
         ++i) {
      const double weight = weights[i] = distribution.Weight(*row++);
      // A first arrival, given that it came before the next one; or the next
      // tick of the shard's clock.
      times[i] =
          unique ? -std::log1p(own.Uniform() * std::expm1(-weight * reach)) /
                       weight
                 : clock += own.Exponential() / reach;
    }
  }
  for (size_t i = 0; i < positive_rows.size(); ++i) {
    positive_weights[i] = shard.Holds(Fingerprint(positives.keys[i]))
                              ? distribution.Weight(positive_rows[i])
                              : 0;
  }
}

}  // namespace carls
