#include "kernels/simd/vectors.h"

#include <limits>

#include "hwy/cache_control.h"
#include "kernels/simd/prefetch.h"
#include "kernels/simd/targets.h"

#define HWY_TARGET_INCLUDE "kernels/simd/vectors.cc"
#include "hwy/foreach_target.h"
#include "kernels/simd/stored-inl.h"

HWY_BEFORE_NAMESPACE();
namespace carls::simd::HWY_NAMESPACE {

template <class Stored, size_t kRows, bool kSquares>
HWY_INLINE void DotsOf(const float* x, const void* const* rows, size_t first,
                       size_t dim, float* out, float* squares) {
  Floats sums[kRows], norms[kRows];
  CARLS_UNROLL for (size_t r = 0; r < kRows; ++r) sums[r] = norms[r] = Splat(0);
  ForVectors(0, dim, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
    const Floats factor = access.Load(x + i);
    CARLS_UNROLL for (size_t r = 0; r < kRows; ++r) {
      const Floats row = Read<Stored>(access, rows[first + r], i);
      sums[r] = hn::MulAdd(factor, row, sums[r]);
      if (kSquares) norms[r] = hn::MulAdd(row, row, norms[r]);
    }
  });
  CARLS_UNROLL for (size_t r = 0; r < kRows; ++r) {
    out[first + r] = hn::ReduceSum(kFloat, sums[r]);
    if (kSquares) squares[first + r] = hn::ReduceSum(kFloat, norms[r]);
  }
}

template <class Stored, bool kSquares>
HWY_INLINE void AllDots(const float* x, const StoredRows& given, size_t count,
                        size_t known, float* out, float* squares) {
  const auto [type, dim, rows] = given;
  constexpr size_t kRows = 4;
  const size_t distance = kRows + PrefetchDistance(dim);
  size_t fetched = 0;
  size_t r = 0;
  for (; r + kRows <= count; r += kRows) {
    for (; fetched < std::min(known, r + kRows + distance); ++fetched) {
      PrefetchRow(rows[fetched], dim * sizeof(typename Stored::Element));
    }
    DotsOf<Stored, kRows, kSquares>(x, rows, r, dim, out, squares);
  }
  for (; r < count; ++r)
    DotsOf<Stored, 1, kSquares>(x, rows, r, dim, out, squares);
}

float Dot(const float* a, const float* b, size_t dim) {
  const void* const row = b;
  float product;
  DotsOf<Float32, 1, false>(a, &row, 0, dim, &product, nullptr);
  return product;
}

void Dots(const float* x, const StoredRows& rows, size_t count, size_t known,
          float* out, float* squares) {
  WithStored(rows.type, [&](auto stored) CARLS_INLINE_LAMBDA {
    using Stored = decltype(stored);
    squares ? AllDots<Stored, true>(x, rows, count, known, out, squares)
            : AllDots<Stored, false>(x, rows, count, known, out, squares);
  });
}

void WeightedSum(const StoredRows& rows, const float* weights, size_t count,
                 float* out) {
  WithStored(rows.type, [&](auto stored) CARLS_INLINE_LAMBDA {
    ForWeightedSum<decltype(stored)>(
        rows.rows, weights, count, rows.dim,
        [&](size_t i, auto access, Floats sum)
            CARLS_INLINE_LAMBDA { access.Store(sum, out + i); });
  });
}

// Sums kWide vectors of each row, from the column `first` on.
template <class Stored, size_t kWide, class Access>
HWY_NOINLINE void SumColumns(const BagStretch& bags, size_t first,
                             Access access, float* sums) {
  using Element = typename Stored::Element;
  const void* const* const rows = bags.rows.rows;
  const float* const weights = bags.weights;
  const int64_t* const starts = bags.starts;
  const size_t dim = bags.rows.dim, offset = bags.first, count = bags.count;
  // The first columns fetch whole rows, so that each is opened once.
  const size_t fetched = first == 0 ? dim * sizeof(Element) : 0;
  const size_t distance = PrefetchDistance(2 * dim);
  const auto pass = [&](const auto& fetch) CARLS_INLINE_LAMBDA {
    for (size_t r = 0; r < std::min(count, distance); ++r) fetch(rows[r]);
    for (size_t bag = 0, r = 0; r < count; ++bag) {
      const size_t end = std::min(count, starts[bag + 1] - offset);
      if (r == end) continue;
      float* const out = sums + bag * dim + first;
      const bool continues = static_cast<size_t>(starts[bag]) < offset;
      Floats own[kWide];
      CARLS_UNROLL for (size_t v = 0; v < kWide; ++v) {
        PrefetchToWrite(out, (4 * dim + v * kLanes) * sizeof(float));
        own[v] = continues ? access.Load(out + v * kLanes) : Splat(0);
      }
      for (; r < end; ++r) {
        fetch(rows[std::min(r + distance, count - 1)]);
        const Floats weight = Splat(weights ? weights[r] : 1);
        CARLS_UNROLL for (size_t v = 0; v < kWide; ++v) {
          own[v] = hn::MulAdd(weight,
                              Read<Stored>(access, rows[r], first + v * kLanes),
                              own[v]);
        }
      }
      CARLS_UNROLL for (size_t v = 0; v < kWide; ++v) {
        access.Store(own[v], out + v * kLanes);
      }
    }
  };
  constexpr size_t kBytes = kWide * kLanes * sizeof(Element);
  if (fetched == kBytes || (fetched > 0 && kCacheLine % fetched == 0)) {
    pass([](const void* row) CARLS_INLINE_LAMBDA {
      CARLS_UNROLL for (size_t at = 0; at < kBytes; at += kCacheLine) {
        PrefetchLine(static_cast<const char*>(row) + at);
      }
    });
  } else {
    pass([fetched](const void* row) CARLS_INLINE_LAMBDA {
      if (fetched > 0) PrefetchRow(row, fetched);
    });
  }
}

void SumBags(const BagStretch& bags, float* sums) {
  WithStored(bags.rows.type, [&](auto stored) CARLS_INLINE_LAMBDA {
    using Stored = decltype(stored);
    const size_t dim = bags.rows.dim;
    size_t i = 0;
    const auto columns = [&](auto wide) CARLS_INLINE_LAMBDA {
      for (; i + wide * kLanes <= dim; i += wide * kLanes)
        SumColumns<Stored, wide>(bags, i, Whole{}, sums);
    };
    columns(Constant<8>());
    columns(Constant<4>());
    columns(Constant<2>());
    columns(Constant<1>());
    if (i < dim) SumColumns<Stored, 1>(bags, i, Tail{dim - i}, sums);
  });
}

bool Contains(const int64_t* values, size_t count, int64_t wanted) {
  int64_t found = 0;
  for (size_t i = 0; i < count; ++i) found += values[i] == wanted;
  return found > 0;
}

void Widen(ValueType type, const void* from, size_t count, float* to) {
  WithStored(type, [&](auto stored) CARLS_INLINE_LAMBDA {
    ForVectors(0, count, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
      access.Store(Read<decltype(stored)>(access, from, i), to + i);
    });
  });
}

void WidenRows(const StoredRows& rows, size_t count, float* to, bool streams) {
  const size_t dim = rows.dim, distance = PrefetchDistance(dim);
  streams &= dim * sizeof(float) % kCacheLine == 0 &&
             reinterpret_cast<uintptr_t>(to) % kCacheLine == 0;
  WithStored(rows.type, [&](auto stored) CARLS_INLINE_LAMBDA {
    const size_t bytes = dim * sizeof(typename decltype(stored)::Element);
    for (size_t r = 0, fetched = 0; r < count; ++r, to += dim) {
      for (; fetched < std::min(count, r + distance); ++fetched)
        PrefetchRow(rows.rows[fetched], bytes);
      const void* const row = rows.rows[r];
      ForVectors(0, dim, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
        const Floats values = Read<decltype(stored)>(access, row, i);
        streams ? hn::Stream(values, kFloat, to + i)
                : access.Store(values, to + i);
      });
    }
  });
  if (streams) hwy::FlushStream();
}

void Narrow(ValueType type, const float* from, size_t count, void* to) {
  WithStored(type, [&](auto stored) CARLS_INLINE_LAMBDA {
    auto* const out = static_cast<typename decltype(stored)::Element*>(to);
    ForVectors(0, count, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
      access.Store(stored.Round(access.Load(from + i)), out + i);
    });
  });
}

void Scale(const float* from, float factor, size_t count, float* to) {
  ForVectors(0, count, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
    access.Store(hn::Mul(access.Load(from + i), Splat(factor)), to + i);
  });
}

void ScaleRows(const float* from, size_t from_stride, const float* factors,
               size_t count, size_t dim, float* to, size_t to_stride) {
  // The hardware does not follow long strides.
  const size_t ahead = PrefetchDistance(4 * dim);
  for (size_t r = 0; r < count; ++r) {
    const size_t coming = std::min(r + ahead, count - 1);
    if (from_stride > dim)
      PrefetchRow(from + coming * from_stride, dim * sizeof(float));
    for (size_t i = 0; i < dim; i += kCacheLine / sizeof(float))
      PrefetchToWrite(to + coming * to_stride + i);
    Scale(from + r * from_stride, factors[r], dim, to + r * to_stride);
  }
}

void AddScaled(const float* from, float factor, size_t count, float* to) {
  ForVectors(0, count, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
    access.Store(
        hn::MulAdd(access.Load(from + i), Splat(factor), access.Load(to + i)),
        to + i);
  });
}

float StoredMaxAbs(ValueType type, const void* values, size_t count) {
  // Compared as integers, NaN is above infinity and cannot get lost.
  Ints most = hn::Zero(kInt);
  WithStored(type, [&](auto stored) CARLS_INLINE_LAMBDA {
    ForVectors(0, count, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
      most = hn::Max(most, hn::BitCast(kInt, hn::Abs(Read<decltype(stored)>(
                                                 access, values, i))));
    });
  });
  return hwy::BitCastScalar<float>(hn::ReduceMax(kInt, most));
}

float Max(const float* values, size_t count) {
  Floats most = Splat(-INFINITY);
  ForVectors(0, count, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
    most = hn::Max(most, access.LoadOr(-INFINITY, values + i));
  });
  return hn::ReduceMax(kFloat, most);
}

// Orders the bits of floats as the floats are ordered, and is its own inverse.
HWY_INLINE int32_t Ordered(int32_t bits) {
  return bits < 0 ? bits ^ 0x7fffffff : bits;
}

// Bisects, since counting has no branch to mispredict and selection has many.
float RoughCutoff(const float* values, size_t count, size_t wanted) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  if (count < wanted) return -kInfinity;
  Floats least = Splat(kInfinity);
  Floats most = Splat(-kInfinity);
  ForVectors(0, count, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
    least = hn::Min(least, access.LoadOr(kInfinity, values + i));
    most = hn::Max(most, access.LoadOr(-kInfinity, values + i));
  });
  const auto rank = [](float x) -> int64_t {
    return Ordered(hwy::BitCastScalar<int32_t>(x));
  };
  const auto value = [](int64_t x) {
    return hwy::BitCastScalar<float>(Ordered(x));
  };
  // Enough values reach `low`, and too few reach `high`.
  int64_t low = rank(hn::ReduceMin(kFloat, least));
  int64_t high = rank(hn::ReduceMax(kFloat, most)) + 1;
  for (size_t reached = count, round = 0;
       reached > wanted + wanted / 8 && high - low > 1; ++round) {
    // Halving the values is best on most data, and halving their bits always
    // ends.
    const float mean = value(low) / 2 + value(high - 1) / 2;
    const int64_t middle = round < 8 && std::isfinite(mean)
                               ? std::clamp(rank(mean), low + 1, high - 1)
                               : low + (high - low) / 2;
    const Floats cutoff = Splat(value(middle));
    Ints counts = hn::Zero(kInt);
    ForVectors(0, count, [&](size_t i, auto access) CARLS_INLINE_LAMBDA {
      const auto reaches =
          hn::Ge(access.LoadOr(-kInfinity, values + i), cutoff);
      counts =
          hn::Sub(counts, hn::VecFromMask(kInt, hn::RebindMask(kInt, reaches)));
    });
    if (const size_t found = hn::ReduceSum(kInt, counts); found >= wanted) {
      low = middle;
      reached = found;
    } else {
      high = middle;
    }
  }
  return value(low);
}

}  // namespace carls::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace carls::simd {

CARLS_DISPATCH(Dot);
CARLS_DISPATCH(Dots);
CARLS_DISPATCH(WeightedSum);
CARLS_DISPATCH(SumBags);
CARLS_DISPATCH(Contains);
CARLS_DISPATCH(Widen);
CARLS_DISPATCH(WidenRows);
CARLS_DISPATCH(Narrow);
CARLS_DISPATCH(Scale);
CARLS_DISPATCH(ScaleRows);
CARLS_DISPATCH(AddScaled);
CARLS_DISPATCH(StoredMaxAbs);
CARLS_DISPATCH(Max);
CARLS_DISPATCH(RoughCutoff);

}  // namespace carls::simd
#endif
