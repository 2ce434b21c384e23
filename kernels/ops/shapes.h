// Shape functions, made of a rule for each output.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "kernels/base/limits.h"
#include "kernels/table/failure.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace carls {

using tensorflow::shape_inference::InferenceContext;
using tensorflow::shape_inference::ShapeHandle;
using ShapeRule = std::function<ShapeHandle(InferenceContext*)>;

// The last rule is also that of all further outputs.
template <class... Rules>
auto Shapes(Rules... given) {
  return [rules = std::vector<ShapeRule>{given...}](InferenceContext* c) {
    return StatusOf([&] {
      for (int i = 0; i < c->num_outputs(); ++i)
        c->set_output(i, rules[std::min<size_t>(i, rules.size() - 1)](c));
    });
  };
}

template <class T>
T Attr(InferenceContext* c, absl::string_view name) {
  T value;
  Raise(c->GetAttr(name, &value));
  return value;
}

inline ShapeHandle AnyShape(InferenceContext* c) { return c->UnknownShape(); }
template <int kRank>
ShapeHandle OfRank(InferenceContext* c) {
  return c->UnknownShapeOfRank(kRank);
}
inline constexpr auto kScalar = OfRank<0>, kVector = OfRank<1>;

inline ShapeRule AsInput(int input) {
  return [=](InferenceContext* c) { return c->input(input); };
}

// An input's shape, less its last axis.
inline ShapeRule LeadingOf(int input) {
  return [=](InferenceContext* c) {
    ShapeHandle shape;
    Raise(c->WithRankAtLeast(c->input(input), 1, &shape));
    Raise(c->Subshape(shape, 0, -1, &shape));
    return shape;
  };
}

// The axes of one, and then those of the other.
inline ShapeRule Joined(ShapeRule first, ShapeRule last) {
  return [=](InferenceContext* c) {
    ShapeHandle shape;
    Raise(c->Concatenate(first(c), last(c), &shape));
    return shape;
  };
}

// With one more axis, whose size is the attribute "dim".
inline ShapeRule RowsIn(ShapeRule leading) {
  return Joined(leading, [](InferenceContext* c) {
    const auto dim = Attr<int64_t>(c, "dim");
    Raise(CheckRange("dim", dim, 1, kMaxDim));
    return c->Vector(dim);
  });
}

// One axis, whose size is a scalar input.
inline ShapeRule SizedBy(int input) {
  return [=](InferenceContext* c) {
    tensorflow::shape_inference::DimensionHandle count;
    Raise(c->MakeDimForScalarInput(input, &count));
    return c->Vector(count);
  };
}

// That of a loss on this input, by the attribute "reduction".
inline ShapeRule LossOf(int input) {
  return [=](InferenceContext* c) {
    const bool reduces = Attr<std::string>(c, "reduction") != "none";
    return reduces ? c->Scalar() : LeadingOf(input)(c);
  };
}

}  // namespace carls
