// What a search must find, by scoring every row in double precision.
#pragma once

#include <utility>

#include "absl/container/flat_hash_map.h"
#include "tests/cpp/numbered_table.h"

namespace carls::test {

// Up to float32's rounding of each score. Of filters it knows `exclude` and
// `allow`.
inline ::testing::AssertionResult SearchesExactly(NumberedTable& table,
                                                  const Floats& queries,
                                                  const Asked& asked) {
  const auto [ids, scores] = table.Search(queries, asked);
  const Contents all = table.Export();
  const size_t dim = table.dim(), size = all.ids.size(), k = asked.k;
  absl::flat_hash_map<int64_t, size_t> rows;
  Doubles norms(size, 1);
  for (size_t r = 0; r < size; ++r) {
    rows[all.ids[r]] = r;
    if (asked.cosine) norms[r] = NormOr1(&all.values[r * dim], dim);
  }
  const auto mark = [&](const Ids& list, bool value, std::vector<char>& marks) {
    for (int64_t id : list) {
      if (rows.contains(id)) marks[rows[id]] = value;
    }
  };
  std::vector<char> allowed(size, !asked.allow);
  if (asked.allow) mark(asked.allow->front(), true, allowed);

  for (size_t q = 0; q < queries.size() / dim; ++q) {
    const auto fail = [&](const char* what, int64_t id) {
      return ::testing::AssertionFailure()
             << "key " << id << " of query " << q << " " << what;
    };
    const float* query = &queries[q * dim];
    const double norm = asked.cosine ? NormOr1(query, dim) : 1;
    const auto exact = [&](size_t r) {
      return Dot(query, &all.values[r * dim], dim) / norm / norms[r];
    };
    const auto rounding = [&](size_t r) {
      double sum = 0;
      for (size_t i = 0; i < dim; ++i)
        sum += std::abs(double{query[i]} * all.values[r * dim + i]);
      return 2e-6 * sum / norm / norms[r] + 1e-43;
    };
    std::vector<char> left = allowed;
    if (asked.exclude) mark((*asked.exclude)[q], false, left);
    for (size_t i = q * k; i < (q + 1) * k; ++i) {
      if (i > q * k && ids[i] != kPadding &&
          std::pair(-scores[i], ids[i]) < std::pair(-scores[i - 1], ids[i - 1]))
        return fail("is out of order", ids[i]);
      if (ids[i] == kPadding && scores[i] == -INFINITY) continue;
      if (!rows.contains(ids[i]) || !std::exchange(left[rows[ids[i]]], false))
        return fail("is not eligible, or comes twice", ids[i]);
      if (!(std::abs(scores[i] - exact(rows[ids[i]])) <=
            rounding(rows[ids[i]])))
        return fail("has a wrong score", ids[i]);
    }
    const double last = scores[(q + 1) * k - 1];
    for (size_t r = 0; r < size; ++r) {
      if (left[r] && exact(r) > last && exact(r) - rounding(r) > last)
        return fail("was missed", all.ids[r]);
    }
  }
  return ::testing::AssertionSuccess();
}

inline constexpr const char* kAwkwardKinds[] = {
    "heavy tails", "near twins", "one dominant column", "mostly zero rows",
    "sparse",      "denormals",  "all sizes",           "one sign",
    "signs",       "rising"};

// Rows that are hard to round to bytes. Up to 100 of them are meant as queries,
// and are not so small that their products vanish.
inline Floats AwkwardRows(absl::string_view kind, size_t count, size_t dim,
                          uint64_t seed) {
  Floats values = Gaussian(count * dim, seed);
  const Floats common = Gaussian(dim, 0);
  Random random = Random(seed).Fork(1);
  for (size_t r = 0; r < count; ++r) {
    const double chance = random.Uniform(), least = count > 100 ? -40 : -8;
    for (size_t i = 0; i < dim; ++i) {
      float& x = values[r * dim + i];
      if (kind == "heavy tails") x = std::pow(x / Normal(random), 3);
      if (kind == "near twins") x = common[i] + 1e-4 * x;
      if (kind == "one dominant column") x += 1e4 * (i == 3);
      if (kind == "mostly zero rows") x *= chance < 0.002 + 3.0 / count;
      if (kind == "sparse") x *= random.Uniform() < 0.03;
      if (kind == "denormals") x *= count > 100 ? 1e-40 : 1;
      if (kind == "all sizes") x *= std::pow(10, least + chance * (15 - least));
      if (kind == "one sign") x = (seed % 2 ? -1 : 1) + 0.01 * x;
      if (kind == "signs") x = std::copysign(1, x);
      if (kind == "rising") x = 0.01 * std::abs(x) + 1.0 * r / count;
    }
  }
  return values;
}

inline Floats Joined(std::initializer_list<Floats> parts) {
  Floats all;
  for (const Floats& part : parts)
    all.insert(all.end(), part.begin(), part.end());
  return all;
}

inline void ForBothSimilarities(absl::FunctionRef<void(bool cosine)> body) {
  InParallel(2, [&](size_t cosine) {
    SCOPED_TRACE(cosine ? "cosine" : "dot");
    body(cosine);
  });
}

}  // namespace carls::test
