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
    if (call.k == 0) {  // A's zeros serve as the scales
      operands.a_scale = operands.b_scale = View::of(cutgen_tensor{operands.a.data, 0, 0, 0, 0}, Type::fp32, 1, 1, 1);
      operands.b_scale.cols = kHalves<Spec>;
      return;
    }
    auto const scales = [&](char const* name, cutgen_tensor const& given, int64_t rows, int64_t cols) {
      return operands.written.check_input(planner, name, View::of(given, Type::fp32, rows, cols, call.batch));
    };
    int64_t const blocks = ceil_div(call.k, kScaleBlock);
    if constexpr (OfA) operands.a_scale = scales("a_scale", call.format[0], call.m, blocks);
    if constexpr (OfB) {
      planner.require(kHalves<Spec> == 1 || call.n % (2 * kScaleBlock) == 0,
                      "gate and up must each be whole blocks of 128 scales wide, and N is %lld; pad them",
                      (long long)call.n);
      operands.b_scale = scales("b_scale", call.format[OfA], blocks, ceil_div(call.n, kScaleBlock));
    }
  }

  template <class Spec, class Fold> static bool fold(Call<Spec>& call, Fold fold_rows) {
    if constexpr (OfA) fold_rows(call.format[0]);
    return !call.b.batch_stride && !(OfB && call.format[kTensors - 1].batch_stride);
  }
};

}  // namespace cutgen::format
