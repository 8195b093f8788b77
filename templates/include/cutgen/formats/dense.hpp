// A weight that is a plain matrix. Every other format derives from this, and replaces what differs. Plain C++.
#pragma once

#include <cutgen/gemm/plan.hpp>
#include <cutgen/sm90/tensor_map.hpp>

namespace cutgen::format {

using gemm::Call, gemm::Operands, gemm::kHalves;

struct Dense {
  static constexpr int kTensors = 0;         // the arrays in a Call's `format`
  static constexpr bool kIsDecoded = false;  // whether it is decoded in registers, with scales for each group along K
  static constexpr bool kBlockScalesA = false, kBlockScalesB = false;
  using Bound = Empty;  // what `bind` leaves in the Operands' `format`

  // The weight's tile in one of Hopper's pipeline stages. sm90::Source loads it.
  template <class Spec, int Rows, int Depth, bool KMajor, int Multicast>
  using Sm90Tile = sm90::OperandTile<Spec::kTypeB, Rows, Depth, KMajor, kHalves<Spec>, Multicast>;

  // Checks and stages A and B.
  template <class Kernel, class Spec>
  static void bind(Planner& planner, Call<Spec> const& call, Operands<Spec>& operands) {
    if (call.k == 0) return bind_zeros<Kernel>(planner, call, operands);
    gemm::bind_a<Kernel>(planner, call, operands);
    View const b =
        operands.written.check_input(planner, "b", View::of(call.b, Spec::kTypeB, call.k, call.n, call.batch));
    gemm::check_layout<Spec>(planner, "b", b, 1);
    for (int half = 0; half < kHalves<Spec>; ++half) {
      operands.b[half] = gemm::readable_weight(planner, gemm::half_of<Spec>(b, half), Kernel::kLayoutB, operands);
    }
  }

  // Fills in a Hopper kernel's parameters for its Sm90Tile.
  template <class Tile, class Spec>
  static void bind_tile(Planner& planner, Operands<Spec> const& operands, typename Tile::Maps& maps) {
    for (int half = 0; half < kHalves<Spec>; ++half) Tile::bind(planner, operands.b[half].transposed(), maps, half);
  }

  // Returns whether a batch shares the weight, and calls `fold_rows` on any of its own arrays that has A's rows.
  template <class Spec, class Fold> static bool fold(Call<Spec>& call, Fold) {
    bool is_shared = !call.b.batch_stride;
    for (cutgen_tensor const& own : call.format) is_shared &= !own.batch_stride;
    return is_shared;
  }

  // A K of 0 becomes one K tile of zeros, so no kernel needs a path for it.
  template <class Kernel, class Spec>
  static void bind_zeros(Planner& planner, Call<Spec> const& call, Operands<Spec>& operands) {
    operands.a = reserve_like(planner, View::of({}, Spec::kTypeA, call.m, 1, call.batch), Kernel::kLayoutA);
    operands.b[0] = operands.b[1] =
        reserve_like(planner, View::of({}, Spec::kTypeB, 1, operands.cols(), call.batch), Kernel::kLayoutB);
    planner.clear(operands.a.data, operands.b[0].data + operands.b[0].span() - operands.a.data);
  }
};

}  // namespace cutgen::format
