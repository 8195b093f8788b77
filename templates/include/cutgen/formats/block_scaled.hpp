// FP8 with a scale for each 128 of K: in A's rows, in 128 x 128 blocks of B, or in both. Plain C++.
#pragma once

#include <cutgen/formats/dense.hpp>

namespace cutgen::format {

template <bool OfA, bool OfB> struct BlockScaled : Dense {
  static constexpr int kTensors = OfA + OfB;
  static constexpr bool kBlockScalesA = OfA, kBlockScalesB = OfB;

  template <class Kernel, class Spec>
  static void bind(Planner& planner, Call<Spec> const& call, Operands<Spec>& operands) {
    Dense::bind<Kernel>(planner, call, operands);
    if constexpr (OfA) {
      View const scales = View::of(call.format[0], Type::fp32, call.m, ceil_div(call.k, kScaleBlock), call.batch);
      View const zero = View::repeating(operands.a.data, Type::fp32);  // A's zeros serve
      operands.a_scale = call.k ? operands.written.check_input(planner, "a_scale", scales) : zero;
    }
    if constexpr (OfB) {
      operands.b_scale = block_scales(planner, {{call.b, call.format[OfA]}, call.k, call.n, call.batch}, operands);
    }
  }

  template <class Spec, class Fold> static bool fold(Call<Spec>& call, Fold fold_rows) {
    if constexpr (OfA) fold_rows(call.format[0]);
    return !call.b.batch_stride && !(OfB && call.format[kTensors - 1].batch_stride);
  }
};

}  // namespace cutgen::format
