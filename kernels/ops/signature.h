// The parts of an op's signature: inputs, outputs, attributes and shapes.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "kernels/base/limits.h"
#include "kernels/platform/guarded.h"
#include "tensorflow/core/framework/op_def_builder.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace carls {

namespace tf = tensorflow;
using tf::shape_inference::InferenceContext;
using tf::shape_inference::ShapeHandle;

using SignaturePart = std::function<void(tf::OpDefBuilder&)>;
// In the syntax of REGISTER_OP. What several ops share has a name.
using Specs = std::vector<std::string>;

// `given` are single specs, or Specs.
template <auto kAdd, class... Given>
SignaturePart Adding(const Given&... given) {
  return [groups = std::vector<Specs>{Specs{given}...}](tf::OpDefBuilder& op) {
    for (const Specs& group : groups) {
      for (const std::string& spec : group) (op.*kAdd)(spec);
    }
  };
}
inline constexpr auto Inputs = [](const auto&... given) {
  return Adding<&tf::OpDefBuilder::Input>(given...);
};
inline constexpr auto Outputs = [](const auto&... given) {
  return Adding<&tf::OpDefBuilder::Output>(given...);
};
inline constexpr auto Attrs = [](const auto&... given) {
  return Adding<&tf::OpDefBuilder::Attr>(given...);
};

// An op that takes a resource is so without this.
inline void Stateful(tf::OpDefBuilder& op) { op.SetIsStateful(); }

using ShapeRule = std::function<ShapeHandle(InferenceContext*)>;

// A rule for each output. The last is also that of all further ones.
template <class... Rules>
SignaturePart Shapes(Rules... given) {
  return [rules = std::vector<ShapeRule>{given...}](tf::OpDefBuilder& op) {
    op.SetShapeFn([rules](InferenceContext* c) {
      return Guarded([&] {
        for (int i = 0; i < c->num_outputs(); ++i)
          c->set_output(i, rules[std::min<size_t>(i, rules.size() - 1)](c));
      });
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

inline ShapeRule AsInput(const char* input) {
  return [=](InferenceContext* c) {
    std::vector<ShapeHandle> shapes;
    Raise(c->input(input, &shapes));
    return shapes[0];
  };
}

// An input's shape, less its last axis.
inline ShapeRule LeadingOf(const char* input) {
  return [=](InferenceContext* c) {
    ShapeHandle shape;
    Raise(c->WithRankAtLeast(AsInput(input)(c), 1, &shape));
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
    CheckRange("dim", dim, 1, kMaxDim + 1);
    return c->Vector(dim);
  });
}

// One axis, whose size is the scalar input in this place.
inline ShapeRule SizedBy(int input) {
  return [=](InferenceContext* c) {
    tf::shape_inference::DimensionHandle count;
    Raise(c->MakeDimForScalarInput(input, &count));
    return c->Vector(count);
  };
}

// That of a loss on this input, by the attribute "reduction".
inline ShapeRule LossOf(const char* input) {
  return [=](InferenceContext* c) {
    const bool reduces = Attr<std::string>(c, "reduction") != "none";
    return reduces ? c->Scalar() : LeadingOf(input)(c);
  };
}

}  // namespace carls
